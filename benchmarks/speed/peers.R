# Rscript peers.R FOLDER ROWS QUANTILES METHOD...
# Reads FOLDER/X and FOLDER/y (doubles, by column). Prints a line for each method that finishes:
# its name, median seconds, extra megabytes, and the coefficients, quantile by quantile.
arguments <- commandArgs(trailingOnly = TRUE)
doubles <- function(name) {
  path <- file.path(arguments[1], name)
  readBin(path, "double", file.size(path) / 8)
}
X <- matrix(doubles("X"), as.integer(arguments[2]))
y <- doubles("y")
A <- cbind(1, X)
taus <- as.numeric(strsplit(arguments[3], ",")[[1]])
clock <- function() sum(proc.time()[1:2])
suppressMessages(library(quantreg))

methods <- list(
  fn = function() rq.fit.fnb(A, y, taus)$coefficients,
  pfn = function() rq.fit.pfn(A, y, taus)$coefficients,
  pfnb = function() rq.fit.pfnb(A, y, taus)$coefficients,
  conquer = function() conquer::conquer(X, y, taus)$coeff
)

measure <- function(name) {
  if (name == "conquer") loadNamespace("conquer")
  before <- sum(gc(reset = TRUE)[, 2])
  times <- c()
  batch <- 1
  # pfn draws a subsample, so one run says little. R's clock counts whole milliseconds.
  while (length(times) < (if (name == "pfn") 3 else 1) || sum(times) * batch < 1) {
    setTimeLimit(cpu = 60, transient = TRUE)
    start <- clock()
    for (i in seq_len(batch)) coefficients <- suppressWarnings(methods[[name]]())
    spent <- clock() - start
    setTimeLimit()
    if (batch == 1 && length(times) == 0) megabytes <- sum(gc()[, 6]) - before
    if (spent < 0.05) {
      batch <- batch * 4
      times <- c()
    } else {
      times <- c(times, spent / batch)
    }
  }
  cat(name, median(times), megabytes, sprintf("%.17g", coefficients), "\n")
  flush(stdout())
}

set.seed(1)
for (name in arguments[-(1:3)]) try(measure(name), silent = TRUE)
