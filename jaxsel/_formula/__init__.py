"""Conversion of formulas and tables to design matrices."""
