"""Inputs of the ensemble network of `auto`.

`schema` names them, and `extraction.compute_features` computes them: `series` has those that describe a series, and
`horizon` those of each forecast bucket. Both read the stored days through `daily_window`.
"""
