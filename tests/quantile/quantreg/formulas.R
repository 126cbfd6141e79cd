# Writes formulas.csv, against which formulas are tested: Rscript formulas.R
# The stored output is from quantreg 5.94 and R 4.2's splines.
library(quantreg)
library(splines)
options(warn = 2)  # a solution that is not unique cannot be compared

rows <- read.csv("simulated.csv")
rows$sex <- c("f", "m", "m")[1 + seq_len(nrow(rows)) %% 3]
rows$cost <- exp(rows$y / 10)
formulas <- c(
  "y ~ arm * sex + ns(age, knots = c(40, 60), Boundary.knots = c(18, 90))",
  "log(cost) ~ ns(age, knots = c(35, 45, 55, 65), Boundary.knots = c(30, 70)) * sex + sqrt(dose)",
  "sqrt(cost + 1) ~ I((age - 50)^2) + age + arm:log(dose) + I(dose^-0.5)",
  "y ~ (arm + sex + dose)^2 - sex:dose + ns(log(age), knots = 3.8, Boundary.knots = c(3, 4.3))",
  "y ~ sex + arm:sex + age:dose"
)
stored <- list()
for (text in formulas) {
  for (tau in c(0.237, 0.771)) {
    fit <- rq(as.formula(text), tau = tau, data = rows)
    table <- summary(fit, se = "ker")$coefficients
    stored[[length(stored) + 1]] <- data.frame(
      formula = sub("Boundary.knots", "boundary", text), quantile = tau, term = rownames(table),
      estimate = table[, 1], std_error = table[, 2], fitted = fitted(fit)[seq_len(nrow(table))]
    )
  }
}
stored <- do.call(rbind, stored)
stored$term <- gsub(", knots.*?Boundary.knots = c\\([^)]*\\)", "", stored$term, perl = TRUE)
write.csv(stored, "formulas.csv", row.names = FALSE)
