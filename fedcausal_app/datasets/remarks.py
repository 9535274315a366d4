"""Tell the user what of some images does not reach the model as it stands in their files."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fedcausal_app.common.names import with_example
from fedcausal_app.common.preprocessing import LONGEST_CROPPED, Preprocessing
from fedcausal_app.datasets.decoding.picture import Remark

_WARNINGS = {
    Remark.PAGES: "have further pages, and only the first is read. If the pages are channels, "
    "save them as the colours of one page",
    Remark.FRAMES: "have several frames, and only the middle one is read. Export the frames that "
    "you want as images",
    Remark.BANDS: "have a further band that is no transparency (alpha), such as infrared. It is "
    "left out, so save the three bands that matter as red, green and blue",
    Remark.FLATTENED: "are flattened to almost one shade by the window. Set window=LOW,HIGH to "
    "the values that matter, or export all images on one scale",
    Remark.TWO_TONE: "have only one or two colours, as masks do. If they are masks, move them out",
}
_LONG = f"are over {LONGEST_CROPPED:g} times as long as they are wide"


@dataclass
class Remarks:
    """Counts the remarks on some images, and keeps an example of each."""

    images: int = 0
    counts: Counter[Remark] = field(default_factory=Counter)
    examples: dict[Remark, str] = field(default_factory=dict)

    def add(self, name: str, remarks: Iterable[Remark]) -> None:
        """Count one more image."""
        self.images += 1
        for remark in set(remarks):
            self.counts[remark] += 1
            self.examples.setdefault(remark, name)

    def warnings(self, whose: str, preprocessing: Preprocessing) -> Iterator[str]:
        """What is lost. `whose` follows the word "images"."""
        for remark, text in _WARNINGS.items():
            is_usual = remark == Remark.TWO_TONE and self.counts[remark] > 0.8 * self.images
            if self.counts[remark] and not is_usual:
                yield self._say(remark, whose, f"{text}.")
        if self.counts[Remark.LONG] and not preprocessing.geometry(is_long=True)[0]:
            fix = "fit=squeeze or fit=pad keeps the whole picture."
            yield self._say(Remark.LONG, whose, f"{_LONG}, and the crop cuts off their ends. {fix}")

    def notes(self, whose: str, preprocessing: Preprocessing) -> Iterator[str]:
        """What was done so that nothing is lost."""
        if self.counts[Remark.LONG] and preprocessing.fit == "auto" and not preprocessing.squeeze:
            text = f"{_LONG}, so they are squeezed, not cropped. 'fit' changes that."
            yield self._say(Remark.LONG, whose, text)

    def _say(self, remark: Remark, whose: str, text: str) -> str:
        some = f"{self.counts[remark]:,} of the {self.images:,} images {whose}"
        return with_example(f"{some} {text}", self.examples[remark])
