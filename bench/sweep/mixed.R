# Fits lme4's or mgcv's model to a table. Prints the seconds of two fits, then the first rows' fitted values.
suppressMessages({library(lme4); library(mgcv)})
args <- commandArgs(TRUE)
table <- read.csv(args[2])
fit <- switch(args[1],
  lme4 = function() lmer(y ~ service + (1 | s) + (1 | d), table, control = lmerControl(calc.derivs = FALSE)),
  bam = function() bam(y ~ s(a, bs = "ps", k = 20) + s(b, bs = "ps", k = 20) + s(c, bs = "ps", k = 20) +
    s(d, bs = "ps", k = 20), binomial, table, discrete = TRUE))
seconds <- c(system.time(model <- fit())[3], system.time(fit())[3])
cat(seconds, fitted(model)[1:100])
