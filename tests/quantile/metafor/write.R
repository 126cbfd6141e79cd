# Writes expected.json beside this file: Rscript write.R
# The stored output is from metafor 3.8-1.
library(metafor)
set.seed(1)
one <- function(sites, spread) {
  errors <- signif(exp(rnorm(sites, -1.5, 0.7)), 4)
  values <- signif(rnorm(sites, 1, sqrt(spread^2 + errors^2)), 4)
  fit <- rma(values, sei = errors, method = "REML", control = list(threshold = 1e-12))
  new <- predict(fit, pi.type = "riley")
  found <- c(
    mean = fit$b, std_error = fit$se, spread = sqrt(fit$tau2), i_squared = fit$I2 / 100,
    p_value = fit$QEp, new_site_lower = new$pi.lb, new_site_upper = new$pi.ub
  )
  sprintf(
    ' {"values": [%s], "errors": [%s], "metafor": {%s}}', toString(values), toString(errors),
    toString(sprintf('"%s": %.10g', names(found), found))
  )
}
cases <- mapply(one, c(3, 4, 5, 8, 12, 12, 30), c(0.5, 0, 2, 0.2, 0, 0.3, 0.1))
writeLines(c("[", paste(cases, collapse = ",\n"), "]"), "expected.json")
