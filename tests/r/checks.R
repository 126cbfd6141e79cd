# Runs after the examples of docs/r.md, among their variables.

near <- function(a, b, tolerance) all(abs(a - b) <= tolerance)

stopifnot(
  is.data.frame(across_sites),
  identical(across_sites$term, coefficients$term),
  near(across_sites$estimate, coefficients$estimate, 0.01 * coefficients$std_error),
  with(subset(coefficients, term == "age"), near(estimate, 20, 3 * std_error)),
  near(with(intervals, mean(lower <= cost & cost <= upper)), 0.9, 0.09),
  near(mean(limits[, 1] <= new$cost & new$cost <= limits[, 2]), 0.9, 0.09)
)

pooled <- suppressWarnings(quantreg::rq(cost ~ age + bmi + smoker, c(0.25, 0.5), sites$north))
stopifnot(near(one_table$estimate, c(coef(pooled)), 0.05 * one_table$std_error))

# An NA of any type leaves its row out, as in rq.
rows <- transform(sites$north, ward = rep(c("a", "b"), 200), urgent = runif(400) < 0.5)
rows$age[1:10] <- rows$bmi[11:20] <- rows$smoker[21:30] <- NA
rows$ward[31:40] <- rows$urgent[41:50] <- NA
invisible(reticulate::import("warnings")$simplefilter("ignore"))
stopifnot(fq$QuantileRegressor(0.5)$fit(columns(rows), rows$cost)$n_rows_ == 350)

refusal <- tryCatch(fedquantile("init", "north.csv", "--outcome", "cots"), error = conditionMessage)
stopifnot(grepl("Did you mean 'cost'", refusal))
