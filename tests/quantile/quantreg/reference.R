# Writes the files beside it, against which QuantileRegressor is tested: Rscript reference.R
# The stored output is from quantreg 5.94.
library(quantreg)

set.seed(20)
n <- 400
simulated <- data.frame(
  age = round(runif(n, 20, 80), 2),
  dose = round(rlnorm(n), 4),
  arm = sample(c("control", "high", "low"), n, replace = TRUE)
)
simulated$y <- round(
  with(simulated, 0.1 * age + dose - (arm == "high") + (1 + 0.02 * age) * rt(n, 4)), 6
)
write.csv(simulated, "simulated.csv", row.names = FALSE, quote = FALSE)

data(engel)
models <- list(
  engel = list(foodexp ~ income, engel),
  simulated = list(y ~ age + dose + arm, simulated)
)
rows <- list()
for (name in names(models)) {
  for (tau in c(0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)) {
    unique <- TRUE
    fit <- withCallingHandlers(
      rq(models[[name]][[1]], tau = tau, data = models[[name]][[2]]),
      warning = function(w) unique <<- !grepl("nonunique", conditionMessage(w))
    )
    iid <- summary(fit, se = "iid")$coefficients
    ker <- summary(fit, se = "ker")$coefficients
    nid <- tryCatch(summary(fit, se = "nid")$coefficients, error = function(e) ker * NA)
    boot <- summary(fit, se = "boot", bsmethod = "wxy", R = 4000)$coefficients
    rows[[length(rows) + 1]] <- data.frame(
      data = name, quantile = tau, term = rownames(iid), estimate = iid[, 1], loss = fit$rho,
      unique = unique, iid = iid[, 2], iid_p = iid[, 4], ker = ker[, 2], ker_p = ker[, 4],
      nid = nid[, 2], nid_p = nid[, 4], bootstrap = boot[, 2]
    )
  }
}
write.csv(do.call(rbind, rows), "reference.csv", row.names = FALSE, quote = FALSE)
