"""Tables of prices, as people paste them. Every price here is made up."""

import pytest

from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.price_list import read_price_list
from autotune.schema.errors import BadInput

PRESETS = find_presets()


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "offers.csv"
        path.write_bytes(text.encode(encoding))
        return read_price_list(str(path), PRESETS, None)

    return read


def rented(prices):
    return [(o.cluster, o.devices, round(o.price_per_device_hour, 6)) for o in prices.offers]


@pytest.mark.parametrize(
    "text",
    [
        "device,price\nh100,2.49\nrtx4090,0.4\n",
        "H100 SXM,2.49\nRTX 4090,.40",
        "H100;2,49 €\r\n4090;0,40 €\r\n",
        "GPU\t$/hr\nNVIDIA H100 80GB HBM3\t$2.49\nNVIDIA GeForce RTX 4090\t$0.40/hr\n",
        "Our quotes, in March\n\nName,Price (USD/h)\nH100,2.49\n,\nRTX 4090 (24 GB),0.4\n",
        "sep=;\nGPU Type;per GPU hour\nH100;2,490\nRTX 4090;0,400\n",
        "| GPU | Hourly |\n|---|--:|\n| H100 | 2.49 USD |\n| RTX 4090 | 0.40 USD |\n",
        "GPU model   On-demand\nH100 SXM    $2.49 / GPU / hr\nRTX 4090    $0.40 / GPU / hr\n",
        "gpuName,pricePerHour\nH100,2.49\ngpuName,pricePerHour\nRTX 4090,0.4\n",
        "gpu,price per month,price per hour\nH100,1800,2.49\nRTX 4090,290,0.4\n",
        'gpu,price\nH100,$59.76/day\nRTX 4090,"$292 per month"\n',
        "gpu,spot,1 yr reserved $/hr,on-demand\nH100,1,2,2.49\nRTX 4090,,0.3,0.4\n",
        "gpu,total cost,$/TFLOP,$/hr\nH100,500,0.002,2.49\nRTX 4090,300,0.002,0.4\n",
        "No.,gpu,price\n1,H100,2.49\n2,RTX 4090,0.4\n",
        "gpu,price (cents/hr)\nH100,249\nRTX 4090,40\n",
        "gpu,price per 24h\nH100,59.76\nRTX 4090,9.6\n",
        "gpu,price per 10 min\nH100,0.415\nRTX 4090,0.06666667\n",
        'gpu,annual cost\nH100,"21,812.40"\nRTX 4090,"3,504"\n',
        "gpu,annual hourly rate\nH100,2.49\nRTX 4090,0.4\n",
        "GPU;Preis pro Monat\nH100;1.817,70\nRTX 4090;292\n",
        "gpu,price,unit\nH100,2.49,hour\nRTX 4090,292,month\n",
        "All prices are per GPU per day\ngpu,price\nH100,59.76\nRTX 4090,9.6\n",
        "H100: $2.49/hr\nRTX 4090 $0.40\n",
        "gpu,storage price,cost\nH100,0.1,2.49\nRTX 4090,0.1,0.4\n",
    ],
)
def test_a_bare_device_is_one_device_however_the_table_is_laid_out(read, text):
    prices = read(text)
    assert rented(prices) == [("h100", 1, 2.49), ("rtx4090", 1, 0.4)]
    assert prices.left_out == ()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheets_encodings_keep_the_currency_and_the_lines(read, encoding):
    prices = read("Offers\ngpu;price\nH100;2,49 €\n", encoding)
    assert (rented(prices), prices.currency) == ([("h100", 1, 2.49)], "EUR")
    assert prices.offers[0].line == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu,price\n8x H100,24", ("h100", 8, 3)),
        ("gpu,price\nH100 x8,24", ("h100", 8, 3)),
        ("gpu,price\n8 \N{MULTIPLICATION SIGN} H100,3/GPU/hr", ("h100", 8, 3)),
        ("gpu,PRICE/GPU/HR*\n8x H100,3", ("h100", 8, 3)),
        ("device,devices,price_per_hour\nh100,8,24", ("h100", 8, 3)),
        ("device,devices,price_per_device_hour\nh100,8,3", ("h100", 8, 3)),
        ("device,count,total GPU price\nh100,8,24", ("h100", 8, 3)),
        ("DEVICE,GPUS,PRICE_PER_HOUR\nh100,4,12", ("h100", 4, 3)),
        ("device,# GPUs,price\nh100,4,12", ("h100", 4, 3)),
        ("name,Number of GPUs,price\nh100,4,12", ("h100", 4, 3)),
        ("GPUs,price\n2x H100,6", ("h100", 2, 3)),
        ("instance,price\np5.48xlarge,40", ("p5.48xlarge", 8, 5)),
        ("instance,GPU,price\np5.48xlarge,8,40", ("p5.48xlarge", 8, 5)),
        ("instance,price per GPU hour\np5.48xlarge,5", ("p5.48xlarge", 8, 5)),
        ("instance,price\n2x p5.48xlarge,80", ("p5.48xlarge", 16, 5)),
        ("instance,gpu,gpus,price\ng5.24xlarge,A10G,4,8", ("a10g", 4, 2)),
        ("instance,price\ng5.xlarge,1.006", ("g5.xlarge", 1, 1.006)),
        ("gpu,price\nNVIDIA A100 80GB PCIe,2", ("a100-80gb-pcie", 1, 2)),
        ("gpu,VRAM,price\nA100 SXM,40 GB,1", ("a100-40gb", 1, 1)),
        ("gpu,GPU memory,price\n8x A100 SXM,640,16", ("a100-80gb", 8, 2)),
        ("gpu,memory,price\nA100 SXM,40GB,1", ("a100-40gb", 1, 1)),
        ("gpu,form factor,price\nH100,PCIe,2", ("h100-pcie", 1, 2)),
        ('gpu,monthly price\nH100,"$1,460"', ("h100", 1, 2)),
        ("gpu,gpus,pricePerGPUHour\nH100,8,3", ("h100", 8, 3)),
        ("gpu,gpus,price,per\nH100,8,3,GPU", ("h100", 8, 3)),
        ("gpu,gpus,unit price,total price\nH100,8,3,24", ("h100", 8, 3)),
        ("gpu,Price per 8-GPU node\nH100,24", ("h100", 8, 3)),
        ("gpu,size,price\nH100,8x,24", ("h100", 8, 3)),
        ("Prices per GPU hour\ngpu,price\n8x H100,3", ("h100", 8, 3)),
        ("gpu,price\nH100x8,24", ("h100", 8, 3)),
        ("gpu,price\nH100 (8x),24", ("h100", 8, 3)),
        ("instance,price\ngpu_8x_h100_sxm5,24", ("h100", 8, 3)),
        ("gpu,price\nH100,400円", ("h100", 1, 400)),
        ("gpu,vram_gb,price\nV100,16,1", ("v100-16gb", 1, 1)),
    ],
)
def test_what_a_row_rents_and_what_its_price_pays_for(read, text, expected):
    assert rented(read(text)) == [expected]


def test_a_cluster_file_beside_the_table_is_rented_whole(read, tmp_path):
    (tmp_path / "ours.yaml").write_text("device: a100-80gb\ndevices: 4\n")
    [offer] = read("cluster,price\nours.yaml,6\n").offers
    assert (offer.name, offer.devices, offer.price_per_device_hour) == ("ours", 4, 1.5)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("A100,,,1", "Choose from: a100-40gb, a100-40gb-pcie, a100-80gb, a100-80gb-pcie"),
        ("RTX 4060 Ti,,,1", "RTX 4060 Ti is not a preset"),
        ("RTX 4090,,48,1", "RTX 4090 48GB is not a preset"),
        ("L4,,,", "no price"),
        ("L4,,,N/A", "N/A, is not one amount"),
        ("L4,,,0", "above 0"),
        ("L4,,,-$1", "above 0"),
        ("L4,,,1-2", "not one amount"),
        ("L4,,,80¢", "not one amount"),
        ("L4,,,2 credits", "not one amount"),
        ("L4,1-8,,1", "1-8, is not a whole number"),
        ("L4,0,,1", "no devices"),
        ("8x L4,4,,1", "means 8 devices, and its count is 4"),
        ("missing.yaml,,,1", "missing.yaml"),
        ("local,,,1", "no accelerator"),
    ],
)
def test_a_row_that_cannot_be_told_is_left_out_with_its_line(read, row, reason):
    prices = read(f"gpu,count,vram,price\nH100,,,2\n{row}\n")
    assert rented(prices) == [("h100", 1, 2)]
    [left_out] = prices.left_out
    assert left_out.line == 3
    assert reason in left_out.reason


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu,price\nH100,$2\nL4,€1", r"mixes currencies: \$ on line 2, EUR on line 3"),
        ("gpu,price (USD)\nH100,2\nL4,1 CAD", "mixes currencies"),
        ("gpu,price,currency\nH100,$2,USD\nL4,$1,CAD", "USD on line 2, CAD on line 3"),
        ("gpu,price\nH100,2.5\n8x H100,2.4", "line 3: 2.4 may be the price of all 8 devices or"),
        ("GPU,Count,$/hr\nH100,8,2.49\nL40S,1,0.9", "line 2: 2.49 may be the price of all 8"),
        ("gpu,price\nH100,1460", "line 2: 1460 is high for an hour of H100"),
        ("gpu,price per node\nH100,24", "Give the node's devices, as in 8x H100"),
        ("gpu;price\nH100;2.490", "line 2: the price 2.490 may be 2.49 or 2490"),
        ("gpu,price\nH100,2,49", "line 2, has 3 cells"),
        ("H100,8,2.49", "has no header"),
        ("", "has no header"),
        ("gpu,price\n", "has no rows"),
        ("gpu,price\nA100,1", "no offer that can be planned:\n  line 2, A100: Several"),
        ("gpu,price\n" + 101 * "H100,2\n", "101 rows, and a plan ranks at most 100"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def test_labels_name_an_offer_and_stay_text(read):
    prices = read("Provider,Region,Instance,GPU,Price\nAc\x1b[2Jme,eu,p5.48xlarge,H100,40\n")
    assert prices.offers[0].name == "p5.48xlarge, Ac[2Jme, eu"


def test_columns_that_are_not_used_are_named(read):
    prices = read("gpu,vCPUs,on-demand,spot\nH100,26,3,1\n")
    assert rented(prices) == [("h100", 1, 3)]
    assert "under `on-demand`, and not `spot`" in prices.remarks[0]
    assert prices.remarks[1] == "These columns are not used: vCPUs"
