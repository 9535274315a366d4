"""What a person needs to know of a served model and of each answer, in sentences."""

from fedcausal_app.common.names import some_of
from fedcausal_app.inference.inputs import Read
from fedcausal_app.inference.model import Model, Prediction
from fedcausal_app.inference.track_record import read_scores

_MOST_NAMES, _MOST_SCORES = 10, 5


class Explainer:
    """Explains one model, from what is stored with it."""

    def __init__(self, model: Model) -> None:
        self._model, self._scores = model, read_scores(model.folder)
        self._site = model.site.summary if model.site else None
        is_mended = self._site and self._site.gain and self._site.gain.beats_guessing
        places = [] if is_mended else [s.where for s in self._scores if s.is_guessing]
        self._guessing = places and f"The model was no better than guessing {places[0]}."

    def sentences(self) -> list[str]:
        """What the model is for, and how it scored."""
        model, site = self._model, self._site
        classes = some_of(model.classes, _MOST_NAMES)
        unit = "a case" if model.task.has_cases else "an image"
        sentences = [f"This model gives {unit} one of these classes, and no other: {classes}."]
        if model.task.is_multi_label:
            sentences = [f"This model looks for these findings in {unit}, and no other: {classes}."]
        if model.task.has_cases:
            sentences.append("The files that you give at once are one case.")
        if model.spec.trained_on:
            sentences.append(f"It learnt from {some_of(model.spec.trained_on, _MOST_NAMES)}.")
        sentences += [score.describe() for score in self._scores[:_MOST_SCORES]]
        if site and site.is_calibrated and self._scores:
            sentences.append("That was before its calibration.")
        return sentences + list(site.sentences() if site else ())

    def cautions(self) -> list[str]:
        """Why its answers may be worth less than they seem."""
        cautions = [f"{self._guessing} So this page gives no answers."] if self._guessing else []
        if not (self._scores or (self._site and self._site.gain)):
            cautions.append("No score is stored with this model, so its accuracy is not known.")
        if not (self._site and self._site.is_calibrated):
            cautions.append(
                "It is not calibrated to this site, so its percentages may be too high."
            )
        return cautions + self._model.skipped

    def doubt(self, image: Read, prediction: Prediction) -> str | None:
        """Why the label should not be taken as an answer, if there is a reason."""
        if image.flaw:
            return image.flaw
        if prediction.unfamiliar:
            fix = "" if self._site else " If it is usual here, calibrate the model to this site."
            return f"This image is unlike those that the model knows.{fix}"
        return self._guessing or None

    def reason(self, prediction: Prediction) -> str | None:
        """Why the label is not the likeliest class, if it is not."""
        assert prediction.probabilities is not None
        likeliest = self._model.classes[prediction.probabilities.argmax()]
        if not self._site or likeliest == prediction.label or prediction.findings is not None:
            return None
        start, site = f"{likeliest} is likelier, but the model is set", self._site
        if site.sensitivity and site.positive in (prediction.label, likeliest):
            return (
                f"{start} to find {100 * site.sensitivity:g}% of all {site.positive}. So it gives "
                "that answer from a fixed threshold, and not from the highest percentage."
            )
        return (
            f"{start} to miss no class more than another, so it favours those that are rare here."
        )
