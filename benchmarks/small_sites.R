# The pooled slopes and their errors. Arguments: the rows' file, the kind, the ties' step, quantiles.
suppressMessages({library(quantreg); library(survival)})
a <- commandArgs(TRUE)
d <- read.csv(a[1]); kind <- a[2]; step <- as.numeric(a[3]); taus <- as.numeric(a[-(1:3)])
x <- grep("^x", names(d), value = TRUE)
f <- reformulate(c(x, if (kind %in% c("own", "logistic")) "factor(site)"), "y")
set.seed(1)

slopes <- function(d) {
  d$y <- d$y + step * (runif(nrow(d)) - 0.5)
  if (kind == "censored") {
    grid <- seq(0.01, max(taus) + 0.02, 0.01)
    fit <- crq(update(f, Surv(y, event) ~ .), data = d, method = "PengHuang", grid = grid)
    return(c(coef(fit, taus)[x, ]))
  }
  w <- d$w / mean(d$w)
  X <- SparseM::as.matrix.csr(model.matrix(f, d) * w)
  c(sapply(taus, function(tau) {
    rq.fit.sfn(X, d$y * w, tau, control = list(tmpmax = 1e6))$coefficients[1 + seq_along(x)]
  }))
}

resampled <- function(d) {
  if (kind == "survey") {  # Rao and Wu: one cluster fewer from each stratum
    return(do.call(rbind, lapply(split(d, d$site), function(s) {
      each <- split(s, s$psu); n <- length(each)
      transform(do.call(rbind, sample(each, n - 1, TRUE)), w = w * n / (n - 1))
    })))
  }
  rows <- seq_len(nrow(d))
  d[unlist(sample(split(rows, if (kind == "shared") d$site else rows), replace = TRUE)), ]
}

out <- suppressWarnings(if (kind %in% c("logistic", "conditional")) {
  fit <- if (kind == "logistic") glm(f, binomial, d) else clogit(update(f, ~ . + strata(site)), d)
  data.frame(estimate = coef(fit)[x], std_error = sqrt(diag(vcov(fit)))[x])
} else {
  data.frame(estimate = rowMeans(replicate(10, slopes(d))),
             std_error = apply(replicate(60, slopes(resampled(d))), 1, sd))
})
write.csv(out, row.names = FALSE)
