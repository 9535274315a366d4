"""`report.html`: one page that says how a model does at unseen sites, and why."""
