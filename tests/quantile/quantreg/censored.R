# Writes the files beside it, against which censored fits are tested: Rscript censored.R
# The stored output is from quantreg 5.94.
library(quantreg)
library(survival)

set.seed(17)
n <- 1000
rows <- data.frame(
  age = round(runif(n, 20, 80), 2),
  dose = round(rnorm(n), 3),
  arm = sample(c("control", "high", "low"), n, replace = TRUE)
)
time <- with(rows, 3 - 0.02 * age + 0.4 * dose + 0.5 * (arm == "high") + (0.5 + 0.01 * age) * rnorm(n))
limit <- with(rows, 2.5 + 0.3 * dose + rlogis(n, scale = 0.7))
rows$time <- round(pmin(time, limit), 5)
rows$event <- as.integer(time <= limit)
write.csv(rows, "censored-rows.csv", row.names = FALSE, quote = FALSE)

taus <- c(0.1, 0.25, 0.5, 0.7)
formula <- Surv(time, event) ~ age + dose + arm
portnoy <- crq(formula, data = rows, method = "Portnoy")
peng <- coef(crq(formula, data = rows, method = "PengHuang"), taus)
errors <- summary(portnoy, taus, R = 1000)
found <- lapply(seq_along(taus), function(j) {
  table <- errors[[j]]$coefficients
  data.frame(
    quantile = taus[j], term = rownames(table), portnoy = table[, "Value"], peng_huang = peng[, j],
    bootstrap = table[, "Std Error"]
  )
})
write.csv(do.call(rbind, found), "censored.csv", row.names = FALSE, quote = FALSE)
