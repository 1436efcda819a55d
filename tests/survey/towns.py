"""Samples of Sweden's 284 municipalities, drawn without a random generator so that R can be given the same rows."""

import numpy as np
import scipy.linalg

import jaxsel

TOWNS = jaxsel.datasets.mu284().assign(
    kind=lambda towns: np.where(towns.SS82 > 0.5 * towns.S82, "left", np.where(towns.CS82 > 9, "right", "mixed")),
    large=lambda towns: towns.P85 > 20,
    region_size=lambda towns: towns.groupby("REG").REG.transform("size"),
    cluster_size=lambda towns: towns.groupby("CL").CL.transform("size"),
)

STRATIFIED = TOWNS[TOWNS.LABEL % 4 == 1].assign(
    w=lambda sample: sample.region_size / sample.groupby("REG").REG.transform("size"),
    gappy=lambda sample: sample.ME84.mask(sample.LABEL % 7 == 0),
    chance=lambda sample: np.minimum(sample.P75 / 120, 1),
)
_ROW = np.arange(len(STRATIFIED))
_SIGNS = scipy.linalg.hadamard(16)[1 + _ROW // 2 % 15] * (-1) ** _ROW[:, None]
STRATIFIED = STRATIFIED.assign(**{f"rep{r}": STRATIFIED.w * (1 + 0.5 * signs) for r, signs in enumerate(_SIGNS.T)})

TWO_STAGE = TOWNS[TOWNS.CL % 3 == 0].groupby("CL").head(3).assign(clusters=50)
LONELY = STRATIFIED[(STRATIFIED.REG != 7) | ~STRATIFIED.REG.duplicated()]

DESIGN = {"sample": STRATIFIED, "strata": "REG", "weights": "w", "fpc": "region_size"}
CALIBRATED = DESIGN | {"population": TOWNS}
STAGES = {"sample": TWO_STAGE, "cluster": ["CL", "LABEL"], "fpc": ["clusters", "cluster_size"]}
REPLICATES = {"sample": STRATIFIED, "weights": "w", "replicate_weights": "rep*"}
