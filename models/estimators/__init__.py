"""Published estimation methods: Holt-Winters, the Kalman filter and smoother, ESSF and the matrix-variate t model."""
