"""Has PyTorch save a very small random model in each of its layouts, for test_torch_files.py.

Run it as `PYTHONPATH=tests/e2e build/venv/bin/python tests/oracle/make_torch_files.py`.
"""

import importlib
from pathlib import Path

from tiny_model import CONFIGS, random_weights

FOLDER = Path(__file__).parent / "expected"
MODEL = {"model_type": "gpt2", "n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 5}
MODEL |= {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
# Whether each is a zip archive, its pickle protocol, and whether its tensors are Parameters.
FILES = {
    "torch-zip.bin": (True, 2, False),
    "torch-legacy.bin": (False, 2, False),
    "torch-zip-parameters.bin": (True, 5, True),
    "torch-legacy-parameters.bin": (False, 5, True),
}


def main():
    torch = importlib.import_module("torch")  # the test imports this file without it
    values = random_weights(CONFIGS["gpt2"] | MODEL, 0)
    state = torch.nn.Linear(1, 1).state_dict()  # for its attributes
    state.clear()
    state |= {name: torch.from_numpy(array).float() for name, array in values.items()}
    state["lm_head.weight"] = state["transformer.wte.weight"]
    parameters = {name: torch.nn.Parameter(value) for name, value in state.items()}
    parameters["lm_head.weight"].note = "an attribute"
    for name, (zipped, protocol, wrapped) in FILES.items():
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
        torch.save(parameters if wrapped else state, FOLDER / name, **options)


if __name__ == "__main__":
    main()
