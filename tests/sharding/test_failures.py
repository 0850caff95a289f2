"""Bad input gets the same clear error on every rank, and a damaged file is left as it is."""

import os
import pickle
from dataclasses import replace

import pytest
import torch.distributed as dist

from ilp_planner import InvalidInputError, PlanningError, shard_model
from ilp_planner.files.checkpoints import read_checkpoint
from tests.support.gloo import features_for, on_ranks
from tests.support.jobs import Setting, assert_learns_as_unsharded
from tests.support.models import cluster

SETTING = Setting()


def broken_loader():
    yield SETTING.batch(0)
    raise OSError("the disk is gone")


def test_every_rank_gets_the_error_and_can_go_on(tmp_path):
    (tmp_path / "file").write_text("")
    of_second = {
        "On rank 1: batches is empty": {"batches": []},
        "On rank 1: No KeyedJaggedTensor .* lacks f_e": {
            "batches": [SETTING.batch(0), features_for(SETTING.configs()[0][:4], 0)]
        },
        "On rank 1: OSError: the disk is gone": {"batches": broken_loader()},
        r"On rank 1: The model has the table ebc.a \(61 x 16.*rank 0's has .* \(60 x 16": {
            "model": replace(SETTING, rows={**SETTING.rows, "a": 61}).model()
        },
        "On rank 1: .* no argument 'foldr'. Did you mean 'folder'": {"foldr": tmp_path},
        "On rank 1: device must be one of": {"device": "tpu"},
        "On rank 1: sharders must be a list": {"sharders": SETTING.sharders()[0]},
        "On rank 1: seconds must be": {"seconds": -1},
    }
    of_first = {
        "No plan exists": {"topology": cluster(2, 0, device="cpu", ddr_cap=2**12)},
        "The topology has 4 ranks, and the job has 2": {"topology": cluster(4)},
        "Cannot make the folder": {"folder": tmp_path / "file" / "job"},
        "is no torch.distributed.checkpoint folder": {"previous": tmp_path},
    }

    def job(rank):
        for at_fault, cases in ((1, of_second), (0, of_first)):
            for words, changes in cases.items():
                usual = {"model": SETTING.model(), "batches": [SETTING.batch(0)], "seconds": 1000}
                with pytest.raises(PlanningError, match=words):
                    shard_model(**{**usual, **(changes if rank == at_fault else {})})
        return bool(SETTING.sharded().plan.plan)

    assert on_ranks(2, job) == [True, True]


@pytest.mark.parametrize("name", ["plan.json", "profile.json"])
def test_a_damaged_file_is_named_and_left_as_it_is(name, tmp_path):
    (tmp_path / name).write_text('{"format": "ilp-pl')

    def job(rank):
        with pytest.raises(InvalidInputError, match=f"{name} is not complete JSON"):
            SETTING.sharded(folder=tmp_path)

    on_ranks(2, job)
    assert {one.name: one.read_text() for one in tmp_path.iterdir()} == {name: '{"format": "ilp-pl'}


def test_one_of_several_launched_ranks_needs_a_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InvalidInputError, match=r"one of 2 ranks\. Call .*init_process_group"):
        SETTING.sharded()


def test_one_process_needs_no_launcher():
    def job(rank):
        dist.destroy_process_group()
        del os.environ["LOCAL_WORLD_SIZE"], os.environ["LOCAL_RANK"]
        assert_learns_as_unsharded(SETTING, SETTING.sharded())

    on_ranks(1, job)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("cut", [False, True])
def test_metadata_that_names_another_class_is_refused_and_not_run(cut, tmp_path):
    data = pickle.dumps(MakesFolder(tmp_path / "made"))
    (tmp_path / ".metadata").write_bytes(data[:9] if cut else data)
    with pytest.raises(
        InvalidInputError, match=r"\.metadata is damaged" if cut else r"names \w+\.mkdir"
    ):
        read_checkpoint(tmp_path)
    assert not (tmp_path / "made").exists()
