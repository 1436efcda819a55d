"""Working models, which select the calibration columns and their ridge penalties."""
