"""Formulas: their text, their functions of one column, and the terms that they give."""
