"""A second, short run on the same sites, which scores the backbone with no training."""

from flwr.serverapp import Grid

from fedcausal_app.common.events import tell
from fedcausal_app.server.federation import Origin
from fedcausal_app.stored.result import ModelScores
from fedcausal_app.strategies import SiteStrategy


def score_zero_shot(trained: SiteStrategy, grid: Grid) -> ModelScores | None:
    """The figure for a run to beat, if it has one."""
    settings, plan = trained.settings, trained.federation.plan
    if settings.algorithm == "zero-shot" or settings.alone or settings.task_name != "single-label":
        return None
    if not (settings.pretrained and trained.method.has_text) or plan.image_tower_only:
        return None
    if settings.is_private:  # it would be a second run, of which the sites' terms know nothing
        tell("note", "In a privacy mode, zero-shot is not scored beside the run.")
        return None
    plain = {"frozen": True, "augment": "none", "predict_views": 0, "adapt": False, "options": {}}
    plain |= {"server_rule": "auto", "tune": "head", "interventions": (), "average_views": 0}
    plain |= {"base_method" if settings.method == "pooled" else "method": "zero-shot"}
    plain |= {"start_from": None, "continuation": False, "depths": False}
    strategy = SiteStrategy(settings.model_copy(update=plain))
    # The sites must still have the same images, and have approved the run that this goes with.
    origin = Origin(plan.run_id, trained.federation.sites, approved=plan.asked)
    strategy.start(grid, strategy.connect(grid, origin))
    history = strategy.history
    tests = strategy.test(grid, history.state.weights)
    return {"validation": history.records[0]["validation"], "tests": tests}
