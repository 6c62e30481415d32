# Fits glmnet's path on every fold, one process per core. Writes the time, then the coefficients.
suppressMessages(library(glmnet))
args <- commandArgs(TRUE)
n <- as.integer(args[2]); d <- as.integer(args[3]); size <- as.integer(args[4])
family <- args[5]; alpha <- as.numeric(args[6])
input <- file(file.path(args[1], "in"), "rb")
x <- matrix(readBin(input, "double", n * d), n)
cox <- family == "cox"
y <- readBin(input, "double", n * (1 + cox))
if (cox) y <- matrix(y, n, dimnames = list(NULL, c("time", "status")))
folds <- readBin(input, "double", n)
grid <- readBin(input, "double", size)
glmnet.control(fdev = 0, devmax = 1)

path <- function(fold) {
  train <- folds != fold
  lambda <- grid / sum(train)
  # glmnet scales a Gaussian target to variance 1, which rescales a ridge penalty.
  if (family == "gaussian" && alpha == 0) lambda <- lambda * sqrt(mean((y[train] - mean(y[train]))^2))
  fit <- glmnet(x[train, ], if (cox) y[train, ] else y[train], family, alpha = alpha, lambda = lambda,
                standardize = FALSE, thresh = as.numeric(args[7]), maxit = 1e7)
  as.vector(if (cox) rbind(0, coef(fit)) else coef(fit))
}

seconds <- system.time(
  paths <- parallel::mclapply(0:max(folds), path, mc.cores = parallel::detectCores())
)[["elapsed"]]
writeBin(c(seconds, unlist(paths)), file.path(args[1], "out"))
