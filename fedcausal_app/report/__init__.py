"""`report.html`: one page that says how a model does at unseen sites, and why.

This package only lays out and draws. The numbers come from `evaluation` and `diagnostics`.
"""
