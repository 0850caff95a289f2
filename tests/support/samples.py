"""The files in tests/samples. Those with a version in their name are frozen."""

from pathlib import Path

SAMPLES = Path(__file__).parent.parent / "samples"
TABLES = SAMPLES / "tables.csv"
PLAN, PROBLEM = SAMPLES / "plan-v1.json", SAMPLES / "problem-v1.json"
FULL_PLAN, FULL_PROBLEM = SAMPLES / "plan-v1-full.json", SAMPLES / "problem-v1-full.json"
STEP_PLAN, STEP_PROBLEM = SAMPLES / "plan-v2.json", SAMPLES / "problem-v2.json"
GROUP_PLAN, GROUP_PROBLEM = SAMPLES / "plan-v3.json", SAMPLES / "problem-v3.json"
PROFILE = SAMPLES / "profile-v1.json"
PEAK_PLAN, PEAK_PROBLEM = SAMPLES / "plan-v4.json", SAMPLES / "problem-v4.json"
