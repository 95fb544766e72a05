"""The head of a token-and-duration transducer (TDT): an LSTM predictor over tokens, and the joint network."""

from foretell.api.errors import ModelError
from foretell.kernels import Backend, Linear, LinearWeights
from foretell.kernels.torch.transducer import TransducerNetworks
from foretell.models.checkpoint import Checkpoint
from foretell.models.layers import Loader


class Transducer:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        config, loader = checkpoint.config, Loader(checkpoint, backend, "")
        if config.get("hidden_act", "relu") != "relu":
            raise ModelError(f"the joint network of {checkpoint.name} must use a ReLU")
        self.durations: list[int] = list(config.get("durations", range(5)))
        """The numbers of frames that a step may advance by."""
        self.max_symbols_per_step: int = config.get("max_symbols_per_step", 10)
        embeddings = backend.place(loader["decoder.embedding.weight"]).clone()
        self.vocab_size, size = embeddings.shape
        self.blank: int = config.get("blank_token_id", self.vocab_size - 1)

        def projection(name: str) -> Linear:
            names = f"decoder.lstm.weight_{name}", f"decoder.lstm.bias_{name}"
            return loader.cached_linear(names, lambda: LinearWeights(loader[names[0]], loader[names[1]]))

        lstm = [
            (projection(f"ih_l{i}"), projection(f"hh_l{i}"))
            for i in range(config.get("num_decoder_layers", 2))
        ]
        projector, head = loader.linear("decoder.decoder_projector"), loader.linear("joint.head")
        self.step = backend.transducer_step(TransducerNetworks(embeddings, lstm, projector, head))
        self.zero_state = embeddings.new_zeros((1 + 2 * len(lstm)) * size)
        """The predictor starts from this state, and reads a blank as its first token."""
