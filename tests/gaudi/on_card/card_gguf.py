"""A GGUF file goes to the card as the floats that it stands for."""

import pytest

from gaudi_spec.errors import InputError
from tests.gaudi.on_card.models import PROMPTS, load
from tests.support.gguf_files import gguf_file
from tests.support.tiny import greedy_reference

pytestmark = [pytest.mark.gaudi_env, pytest.mark.usefixtures("no_warm_up")]


def test_a_gguf_file_gives_the_original_answer_and_takes_no_other_loader(checkpoint, tmp_path):
    _, reference = checkpoint("llama")
    file = gguf_file(tmp_path / "model.gguf", reference)
    expected = greedy_reference(reference, PROMPTS[0], 8)
    engine = load(file)
    assert "optimum-habana's class" in engine.target.description
    assert engine.generate(PROMPTS[0], max_new_tokens=8, ignore_eos=True).token_ids == expected
    with pytest.raises(InputError, match="does not read GGUF files"):
        load(file, load_quantized_model_with_inc=True)
