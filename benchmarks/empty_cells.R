# For each line of input, which names a CSV file, writes ten completions of it by mice beside it.
library(mice, warn.conflicts = FALSE)
input <- file("stdin", "r")
while (length(path <- readLines(input, 1))) {
  rows <- read.csv(path, stringsAsFactors = TRUE, na.strings = "")
  imputed <- mice(rows, m = 10, method = "pmm", printFlag = FALSE, seed = 1)
  write.csv(complete(imputed, "long"), path, row.names = FALSE)
  cat("done\n")
  flush(stdout())
}
