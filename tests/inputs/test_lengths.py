"""`job.lengths`, LoRA's targets and the host's tiers, from what a user types to what is stored."""

import json
import random
import statistics

import pytest
import yaml

from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.schema.errors import BadInput
from autotune.schema.lengths import Lengths, typical_batch
from autotune.schema.recipe import SIMPLEST
from autotune.schema.run import Run
from autotune.storage.identity import identity_of

LLAMA = ["model=llama3-8b", "cluster=h100"]


def job_of(*words):
    return load_request([*LLAMA, *words]).problem.job


@pytest.mark.parametrize(
    "content",
    [
        b"100\n300\n1100\n",
        b"\xef\xbb\xbf# tokens of each\r\n100\r\n\r\n300\r\n0\r\n1100",
        "length\n100\n300\n1100\n".encode("utf-16"),
        b"100, 300, 1100",
        b"1.000000e+02\n3.000000e+02\n1.100000e+03\n",
        b"[\n  100,\n  300,\n  1100\n]\n",
        b',id,"num_tokens"\n0,"a,b",100.0\n1,c,300.0\n2,d,1100.0\n',
        b"filename,seq_len\na,100\nb,300\nc,1100\n",
        b"id\tlength\n7\t100\n8\t300\n9\t1100\n",
    ],
)
def test_a_file_of_lengths_is_read_as_users_write_it(here, content):
    (here / "my lengths.txt").write_bytes(content)
    job = job_of("job.lengths=my lengths.txt", "job.global_batch=8")
    assert (job.seq_len, job.tokens_per_step) == (1100, 8 * 500)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no length above 0"),
        (b"100\nmany\n", "line 2: 'many' is not a count"),
        (b"100\n-5\n", "line 2"),
        (b"100\n1.5\n", "line 2"),
        (b"id,length\n1,100\n,\n2,300\nTotal,400\n", "line 5, is a total"),
        (b"0,100\n1,300\n", "several columns"),
        (b"id,length\n1,100\n2\n", "line 3, has 1 cells"),
        (b"\xff\x00\x80", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(here, content, message):
    (here / "lengths.txt").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        job_of("job.lengths=lengths.txt")


@pytest.mark.parametrize(
    "typed", ["600,4096", "[600,4096]", "{mean:600,max:4096}", "mean=600,max=4096"]
)
def test_a_mean_and_a_maximum_are_kept(typed):
    job = job_of(f"job.lengths={typed}")
    assert job.lengths.mean == pytest.approx(600, abs=0.1)
    assert (job.lengths.max, job.seq_len) == (4096, 4096)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("job.lengths=4096,600", "must be from 1 to its maximum"),
        ("job.lengths=600", "cannot be read.*a mean and a maximum"),
        ("job.packing=true", "needs job.lengths"),
        ("job.adapter=lora job.lora_targets=qkv", "query, key, value, out, gate, up, down"),
        ("job.adapter=lora job.lora_targets=all,foo", "no matrix that can be adapted"),
        ("cluster.host_tiers={cxl:{capacity:1TiB}}", "capacity and gb_per_s"),
        ("cluster.host_tiers={cxl:{capacity:1TiB,gb_per_s:0}}", "cluster.host_tiers.cxl.gb_per_s"),
    ],
)
def test_bad_settings_are_explained(words, message):
    with pytest.raises(BadInput, match=message):
        job_of(*words.split())


def test_seq_len_cuts_longer_sequences_and_yields_to_shorter_ones():
    words = [*LLAMA, "job.lengths=600,4096"]
    cut = load_request([*words, "job.seq_len=512"])
    short = load_request([*words, "job.seq_len=8192"])
    packed = load_request([*words, "job.seq_len=8192", "job.packing=true"])
    assert cut.problem.job.lengths.mean < 512 == cut.problem.job.lengths.max
    assert "are cut to job.seq_len=512" in cut.notes[0]
    assert short.problem.job.seq_len == 4096
    assert "judged on the longest" in short.notes[0]
    assert packed.problem.job.tokens_per_step == 8192 * packed.problem.job.global_batch


def test_a_typical_batch_has_the_mean_and_the_padding_of_real_ones():
    generator = random.Random(0)
    sample = [min(4096, round(generator.lognormvariate(6, 0.9)) + 1) for _ in range(20_000)]
    lengths = Lengths.of_sample(sample)
    batch = typical_batch(lengths, 16)
    assert statistics.fmean(batch) == pytest.approx(statistics.fmean(sample), rel=0.002)
    for size in (2, 8):
        real, typical = (
            statistics.fmean(max(generator.sample(population, size)) for _ in range(5000))
            for population in (sample, batch)
        )
        assert typical == pytest.approx(real, rel=0.04)
        assert lengths.longest_of(size) == pytest.approx(real, rel=0.04)


def test_what_is_stored_gives_the_same_problem_without_the_file(here):
    lengths = here / "lengths.txt"
    lengths.write_text("100\n300\n1100\n")
    words = (
        "job.lengths=lengths.txt job.adapter=dora job.lora_targets=v_proj,query "
        "cluster.disk=1TB cluster.disk_path=."
    )
    request = load_request(
        [*LLAMA, *words.split(), "cluster.host_tiers={cxl:{capacity:1TiB,gb_per_s:30}}"]
    )
    lengths.write_text("100\n500\n900\n1100\n")
    assert identity_of(load_request([*LLAMA, *words.split()])) != identity_of(request)
    lengths.unlink()
    (here / "config.yaml").write_text(yaml.safe_dump(to_config(request)))
    again = load_request(["config.yaml"])
    assert (again.problem, identity_of(again)) == (request.problem, identity_of(request))
    run = request.run(SIMPLEST)
    assert Run.from_json(json.loads(json.dumps(run.to_json()))) == run
