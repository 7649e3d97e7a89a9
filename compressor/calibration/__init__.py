"""Statistics measured on calibration data: Hessians, gradients and activation ranges."""
