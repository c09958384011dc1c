"""A guard's own modules, traced into ONNX. No formula is written a second time."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from lightning_ood.detectors import Detector
from lightning_ood.encoders.base import ExportableEncoder
from lightning_ood.errors import UserError
from lightning_ood.export.onnx_guard import NGRAMS, OUTPUTS
from lightning_ood.guard.scorer import Scorer, with_logits
from lightning_ood.scoring.detector_set import read_views
from lightning_ood.scoring.views import View, encode
from lightning_ood.wording import ngram_features

OPSET = 23
FEATURES = ("text_embedding", "text_middle")  # Further outputs: what a kernel head reads of the encoder.


def readers(scorer: Scorer) -> dict[str, ExportableEncoder]:
    """Return an encoder for each way of tokenising, by the prefix of its inputs. Most guards have one, with none."""
    encoders = _encoders(scorer)
    first, last = encoders[0], encoders[-1]
    alike = first.standalone_tokenizer().to_str() == last.standalone_tokenizer().to_str()
    return {"": first} if alike else {"": first, "pre_": last}


def _encoders(scorer: Scorer) -> list[ExportableEncoder]:
    """Return the one or two encoders that a verdict needs, the fine-tuned one first."""
    encoders = []
    sources = sorted({view.source for view in scorer.plan.views(neighbours=False)} - {"spelling"})
    for encoder in dict.fromkeys(scorer.encoders[source] for source in sources):
        if not isinstance(encoder, ExportableEncoder):
            raise UserError(f"The guard's encoder ({type(encoder).__name__}) cannot be exported. Use Guard.load.")
        encoders.append(encoder)
    return encoders


def input_names(prefix: str) -> list[str]:
    return [f"{prefix}input_ids", f"{prefix}attention_mask"]


class _Scoring(nn.Module):
    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        self.encoders = _encoders(scorer)
        # Tracing finds only the weights of submodules.
        self.weights = nn.ModuleList([*self.encoders, scorer.head, scorer.detector_set.detectors])  # type: ignore[list-item]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        plan, features = self.scorer.plan, dict[View, Tensor]()
        if plan.kernel_views:  # The last of them is the n-grams, which are an input of the graph.
            inputs, features[plan.kernel_views[-1]] = inputs[:-1], inputs[-1]
        needed = sorted(plan.views(neighbours=False))
        for encoder, (ids, mask) in zip(self.encoders, (inputs[:2], inputs[-2:]), strict=False):
            views = [view for view in needed if self.scorer.encoders[view.source] is encoder]
            values = encoder.of_padded(ids, mask, [view.output for view in views])
            features |= {view: values[view.output] for view in views}
        score, reason, *classified = self.scorer.judge(features)
        outputs = [score, reason]
        for probabilities in classified:
            outputs += [probabilities.argmax(1), probabilities.amax(1), probabilities]
        return *outputs, *(features[view] for view in plan.kernel_views[:-1])


def scoring_graph(scorer: Scorer) -> ir.Model:
    """Trace the graph that goes from padded token ids to every output except the p-value."""
    for name, part in zip(scorer.plan.part_names, scorer.detector_set.parts, strict=True):
        if "." in part["class_path"]:
            trial = encode(["one text", "and another"], scorer.plan.views(), scorer.encoders, scorer.placement)
            trial = with_logits(trial, scorer.plan, scorer.head)
            _check(name, scorer.detector_set.detector_of(part), read_views(part, trial))
    inputs: dict[str, Tensor] = {}
    axes = []
    for prefix, encoder in readers(scorer).items():
        ids = torch.tensor(encoder.tokenize(["a " * 7]) * 2)
        inputs |= zip(input_names(prefix), (ids, torch.ones_like(ids)), strict=True)
        axes += [{0: "texts", 1: f"{prefix}tokens"}] * 2
    outputs: Sequence[str] = OUTPUTS[1:] if scorer.plan.classes else OUTPUTS[1:3]
    if scorer.plan.kernel_views:
        inputs[NGRAMS], outputs = torch.from_numpy(ngram_features(["a", "b"])), (*outputs, *FEATURES)
        axes.append({0: "texts"})
    kinds = " and ".join(sorted({encoder.architecture for encoder in _encoders(scorer)}))
    with refusing(f"The guard's model ({kinds})", "Fit one on a BERT or RoBERTa encoder, or serve it with Guard.load."):
        return _traced(_Scoring(scorer), inputs, (tuple(axes),), outputs)


def _check(name: str, detector: Detector, features: Tensor) -> None:
    """Export a user's detector by itself first, so that a failure can name it."""
    remedy = "Write its `compute` with torch operations alone and no branch on values, or choose another detector."
    with refusing(f"The detector {name} ({type(detector).__name__})", remedy), tempfile.TemporaryDirectory() as folder:
        torch.export.export(detector, (features,), strict=False)  # The ONNX exporter would hide a fault.
        ir.save(_traced(detector, {"features": features}, ({0: "texts"},), ["score"]), path := Path(folder, "a.onnx"))
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        session.run(None, {"features": features[[0, 1, 0]].numpy()})


def _traced(module: nn.Module, inputs: Mapping[str, Tensor], axes: tuple, outputs: Sequence[str]) -> ir.Model:
    with torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=axes,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # They hold the paths of source files.
    return program.model


@contextmanager
def refusing(what: str, remedy: str) -> Iterator[None]:
    """Silence the converters, and turn any of their failures into a `UserError` that names `what`."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except OSError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"{what} cannot be exported: {cause}\n{remedy}") from error
    finally:
        logging.disable(level)
