# Writes every plain data frame of at least 100 rows in these packages to the given folder, as CSV.
packages <- c(
  "boot", "carData", "cluster", "datasets", "lattice", "MASS", "nlme", "quantreg", "rpart",
  "survey", "survival"
)
folder <- commandArgs(trailingOnly = TRUE)[1]
dir.create(folder)
for (package in packages) {
  # An item is "name", or "name (file)" where one file holds several tables.
  files <- unique(sub(".*\\((.*)\\)", "\\1", data(package = package)$results[, "Item"]))
  tables <- new.env()
  data(list = files, package = package, envir = tables)
  for (name in ls(tables)) {
    table <- tables[[name]]
    plain <- is.data.frame(table) && all(sapply(table, function(x) is.atomic(x) && is.null(dim(x))))
    if (plain && nrow(table) >= 100) {
      write.csv(table, file.path(folder, paste0(package, ".", name, ".csv")), row.names = FALSE)
    }
  }
}
