"""Describes and draws models and packages. Only `model` and `trial_import` import TVM."""
