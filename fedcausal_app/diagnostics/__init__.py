"""The analyses of a trained model.

A site reduces its images to sums that add up from site to site, and the server turns the sums into
the report's numbers. `predictions` and `features` hold both steps. `examination.Examination` calls
the first at a site, and `analysis.Analysis` calls the second on the server.
"""
