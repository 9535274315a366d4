"""The analyses of a trained model, one in each module.

A site reduces its images to sums that add up from site to site, and the server turns the sums into
the report's numbers. Each module holds both steps. `examination.Examination` calls the first at a
site, and `analysis.Analysis` calls the second on the server.
"""
