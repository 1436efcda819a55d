"""Model averaging for generalised linear models, with weights from exact deviances."""
