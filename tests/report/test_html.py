import os
import re
import shutil
import subprocess

import pytest

from ilp_planner import Problem, SolverOptions, save_report, solve

HOSTILE = '</td><script>document.title="hacked"</script>$\\x$'
ON_A_PHONE = """<script>
document.documentElement.style.width = "375px";
document.querySelectorAll("#tables th")[9].click();
const filter = document.getElementById("filter");
filter.value = "T199";
filter.dispatchEvent(new Event("input"));
const shown = [...document.querySelectorAll("#tables tbody tr")].filter(row => row.offsetHeight);
document.title += "|" + shown.map(row => row.cells[0].textContent);
document.title += "|" + (document.body.scrollWidth <= 375);
const print = [...document.styleSheets[0].cssRules].find(rule => rule.conditionText === "print");
print.media.mediaText = "all";
document.documentElement.style.width = "680px";
filter.value = "";
filter.dispatchEvent(new Event("input"));
const list = document.getElementById("scroll");
const isWhole = list.scrollHeight <= list.clientHeight && document.body.scrollWidth <= 680;
document.title += "|prints whole " + isWhole;
</script>"""


@pytest.fixture(scope="module")
def result():
    return solve(
        Problem.from_arrays([[10], [2], [9]], [[1], [1], [1]], [9, 9], names=[HOSTILE, "b", "c"])
    )


def test_the_report_is_self_contained_and_names_stay_text(result, tmp_path):
    save_report(result, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<script>") == 1 and "&lt;/td&gt;&lt;script&gt;" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))


def test_a_result_renders_in_a_notebook(result):
    assert "lower bound 11.000 ms" in result._repr_html_()


@pytest.fixture(scope="module")
def large_page(tmp_path_factory):
    names = [HOSTILE + "x" * 200, *(f"t{n}" for n in range(1, 2500))]
    costs = [[10**4 - n] for n in range(2500)]
    problem = Problem.from_arrays(costs, [[1]] * 2500, [9] * 1024, names=names)
    page = tmp_path_factory.mktemp("report") / "report.html"
    save_report(solve(problem, solver=SolverOptions(gap=0.5)), page)
    return page


def test_the_report_stays_small_at_full_size(large_page):
    assert large_page.stat().st_size < 2 * 2**20


@pytest.mark.skipif(
    not shutil.which("chromium") and not os.environ.get("CI"), reason="needs Chromium"
)
def test_in_a_browser_the_page_fits_a_phone_sorts_filters_and_runs_no_name(large_page, tmp_path):
    (page := tmp_path / "report.html").write_text(large_page.read_text() + ON_A_PHONE)
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        page.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    shown = ",".join(f"t{n}" for n in (*range(1999, 1989, -1), 199))
    assert (
        f"<title>Plan for 2,500 tables on 1,024 ranks|{shown}|true|prints whole true</title>" in dom
    )
