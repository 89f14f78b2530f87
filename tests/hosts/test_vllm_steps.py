"""The part of the vLLM adapter that runs at each step, against vLLM's contract. It needs no vLLM."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from dflash_engine import Proposal, StepOutput
from dflash_engine.hosts.vllm.steps import DraftLogits, step_input
from tests.support import DEVICE, error
from tests.support.drafters import CAPACITY, CONFIGS, Host, drafter_for, script
from tests.support.tape import Tape, Tapes

pytestmark = pytest.mark.device
TEMPERATURE = torch.tensor([0.7, 1.3, 0.0, 1.0])


class Runner:
    """vLLM's buffers: int32, padded, and indexed by slot where vLLM's are."""

    def __init__(self):
        self.lengths, self.tables = [0] * 4, torch.randperm(48).int().view(4, 12)

    def arguments(self, work):
        def tensor(values, dtype=torch.int32):
            return torch.as_tensor(values).to(DEVICE, dtype)

        slots, features, keep, anchors = (list(column) for column in zip(*work, strict=True))
        rows = torch.tensor([len(x) for x in features])
        batch = SimpleNamespace(
            num_reqs=len(work),
            num_tokens=int(rows.sum()),
            positions=tensor([7] * int(rows.sum())),  # As in an image.
            idx_mapping=tensor(slots),
            query_start_loc=tensor([0, *rows.cumsum(0), rows.sum()]),
            seq_lens=tensor([*(self.lengths[slot] + count for slot, count in zip(slots, rows, strict=True)), 0]),
        )
        last_sampled = torch.zeros(4, 1).long().index_put((torch.tensor(slots),), torch.tensor(anchors)[:, None])
        for slot, count in zip(slots, keep, strict=True):
            self.lengths[slot] += count
        taps = torch.cat([*features, torch.full((3, 128), torch.nan)]).to(DEVICE).chunk(2, 1)
        sampling = TEMPERATURE.to(DEVICE), tensor([5, 6, 7, 8], torch.long)
        rejected, tables = tensor(rows - torch.tensor(keep)), tensor(self.tables[[*slots, 0]])
        return batch, taps, rejected, last_sampled.to(DEVICE), tables, sampling


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.pitfall("multimodal")
def test_drafts_probabilities_and_confidence_under_graphs(config):
    drafter = drafter_for(config, device=DEVICE, capacity=replace(CAPACITY, host_pages=True), confidence=True)
    if DEVICE.type == "cpu":
        drafter.capture(Tapes())
    plain, runner = Host(drafter_for(config, confidence=True)), Runner()
    logits = DraftLogits(table := torch.full((4, drafter.draft_tokens, 224), -torch.inf, device=DEVICE))
    for work in script(config):
        work = [item for item in work if item[0] != drafter.scratch_slot]
        arguments = runner.arguments(work)
        # A tape refuses any read on the host.
        inputs = Tape().record(lambda arguments=arguments: step_input(*arguments))
        out = drafter.step(inputs)
        Tape().record(lambda inputs=inputs, out=out: logits.write(inputs, out))
        sampling = {"temperature": inputs.temperature.cpu(), "seeds": inputs.seeds.cpu()}
        expected = plain.drafter.step(replace(plain.inputs(work), **sampling))
        assert out.tokens.tolist() == expected.tokens.tolist()
        assert error(out.confidence, expected.confidence) < 1e-3
        ids, probs = expected.proposal.ids, expected.proposal.probs
        dense = probs if ids is None else torch.zeros(*ids.shape[:2], 224).scatter_(2, ids, probs)
        for row, (slot, *_) in enumerate(work):
            if TEMPERATURE[slot]:
                assert error((table[slot] / TEMPERATURE[slot]).softmax(1), dense[row]) < 1e-3


def test_a_sick_drafter_proposes_a_point_mass():
    table, inputs = torch.zeros(1, 2, 5), SimpleNamespace(slots=torch.tensor([0]), temperature=torch.ones(1))
    proposal = Proposal(None, torch.full((1, 2, 5), torch.nan))
    DraftLogits(table).write(inputs, StepOutput(tokens=torch.tensor([[3, 0]]), lengths=None, proposal=proposal))
    assert table.softmax(2).tolist() == [[[0, 0, 0, 1, 0], [1, 0, 0, 0, 0]]]
