"""Makes text of an exact length in tokens, which any server can take, and counts tokens."""

import itertools
import logging
from bisect import bisect_right
from typing import Self

import numpy as np

from ebbtide.config.model import ModelSettings
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.weights.files import locate_tokenizer

logger = logging.getLogger(__name__)

# Each is one token in nearly every tokenizer, with a space before it or without.
_COMMON_WORDS = """
    about act add after again age air all also and any area arm art ask away back bad bag ball
    bank bar base bed best big bit black blue board body book both box boy break build but buy
    call can car card care case cat cell change check child city class clean clear close code
    color come cook core cost count cover cross cut dark data date day dead deep dog done door
    down draw drive drop each east edge end even event eye face fact fall family far fast feed
    field file fill find fine fire first fish fit five flat flow fly food foot for force form four
    free friend from front full fun game gas get girl give gold good great green ground group grow
    half hand hard have head heart heat help here high hit hold home hot hour house how human ice
    image item job join just keep key kind know land large last law lead learn left leg let letter
    level life light like line link list live load local lock long look love low made mail main
    make man many map mark mass match mind model money month more most move music name near need
    net new news next night note now number off oil old one only open order other out over own
    page paper park part party pass path pay people phone pick place plan plant play point port
    post power press price print public put race rate read real red rest right ring risk road rock
    room root round rule run safe same say school sea second see self send set ship shop short
    show side sign site size skin sleep slow small soft some sound space speed star start state
    step stone stop store story style sun table take talk team term test text that the then thing
    think this three time top town track train tree true try turn two type under unit use value
    view voice walk wall war watch water way web week well west what when white wide will wind
    with wood word work world write year yes
""".split()  # noqa: SIM905
_FEWEST_WORDS = 32  # with fewer, prompts would share prefixes by chance
_CHARACTERS_PER_TOKEN = 4

_TOPICS = ("writing", "history", "science", "code", "money", "travel", "health", "law", "maths")
_ADVICE = (
    "give the answer first and the reasons after it",
    "say plainly when you are not sure",
    "use short sentences and everyday words",
    "offer one concrete example",
    "ask for any detail that is missing",
    "keep a warm and patient tone",
    "check each step before you go on",
)


class Words:
    """Without a tokenizer, lengths are close for most models but not exact."""

    def __init__(self, tokenizer: Tokenizer | None = None) -> None:
        self._tokenizer = tokenizer
        self.added_tokens = len(tokenizer.encode("")) if tokenizer else 0  # such as a start token
        words = _COMMON_WORDS
        if tokenizer:
            words = [word for word in words if self.count(f"{word} {word}") == 2]
            if len(words) < _FEWEST_WORDS:
                logger.warning("this tokenizer splits common words: prompts are longer than asked")
                words = _COMMON_WORDS
        self._words = np.array(words, dtype=object)

    @classmethod
    def load(cls, name: str) -> Self:
        """With the tokenizer of a hub model or a folder."""
        return cls(Tokenizer(locate_tokenizer(name, None, ModelSettings(model=name))))

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def draw(self, random: np.random.Generator, count: int) -> list[str]:
        """Words that come to `count` tokens when they are joined with spaces."""
        return list(self._words[random.integers(len(self._words), size=count)].tolist())

    def count(self, text: str) -> int:
        """The tokens of a text, without `added_tokens`."""
        if self._tokenizer is None:
            return -(-len(text) // _CHARACTERS_PER_TOKEN)
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def system_prompt(self, length: int) -> str:
        """Instructions that read as real ones, so that answers are ordinary: `length` tokens."""
        rules = zip(itertools.cycle(_TOPICS), itertools.cycle(_ADVICE))
        sentences = (f"When the subject is {topic}, {advice}." for topic, advice in rules)
        supply = itertools.chain.from_iterable(map(str.split, sentences))
        words = ["You", "are", "a", "helpful", "assistant.", *itertools.islice(supply, length)]

        def tokens_in(num_words: int) -> int:
            return self.count(" ".join(words[:num_words]))

        fits = bisect_right(range(len(words)), length, key=tokens_in) - 1
        return " ".join([*words[:fits], *self._words[: length - tokens_in(fits)]])
