# Writes rows.csv, and R's pooled fits of it in expected.csv. Run it in this folder.
library(survey)
set.seed(1)
n <- 2400
site <- rep(1:24, each = 100)
d <- data.frame(site = sprintf("s%02d", site), size = round(rnorm(24), 2)[site],
                stratum = site, psu = rep(1:4, each = 25, times = 24),
                age = round(rnorm(n, 60, 10)), arm = rbinom(n, 1, 0.5), w = round(runif(n, 1, 3), 1))
shared <- rnorm(24, 0, 0.5)[site] + rnorm(96, 0, 0.4)[rep(1:96, each = 25)]
d$y <- round(0.05 * d$age + 0.5 * d$arm + 0.3 * d$size + shared + rnorm(n), 2)
d$dead <- rbinom(n, 1, plogis(-3 + 0.03 * d$age - 0.4 * d$arm + shared))
write.csv(d, "rows.csv", row.names = FALSE)

each <- svydesign(~1, weights = ~1, data = d)
by_site <- svydesign(~site, weights = ~1, data = d)
surveyed <- svydesign(~psu, strata = ~stratum, weights = ~w, nest = TRUE, data = d)
fits <- list(
  linear = svyglm(y ~ age + arm + site, each),
  logistic = svyglm(dead ~ age + arm + site, each, family = quasibinomial()),
  by_site = svyglm(y ~ age + arm + size, by_site),
  survey = svyglm(y ~ age + arm, surveyed),
  survey_logistic = svyglm(dead ~ age + arm, surveyed, family = quasibinomial()))
lines <- lapply(names(fits), function(name) {
  found <- coef(summary(fits[[name]], df.resid = Inf))
  found <- found[rownames(found) %in% c("age", "arm", "size"), ]
  data.frame(model = name, term = rownames(found), estimate = found[, 1], std_error = found[, 2])
})
write.csv(do.call(rbind, lines), "expected.csv", row.names = FALSE)
