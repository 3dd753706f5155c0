"""What a fit says of a study, as images, tables and figures: effects, change over time, and regions."""

import re
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..analysis.cohort import CohortEffects
from ..analysis.effects import Effect, Effects
from ..analysis.regions import region_table, template_labels, volume_table
from ..estimation.fit import FittedModel
from ..plugin.image_io import Geometry, write_image
from .charts import chart
from .figures import peak_of, plot_maps, plot_volume_change
from .folder import Findings, ResultFolder
from .model_figures import Presentation, Through, anatomy_of, geometry_for
from .record import plain

LEVEL = 0.05
SHOWN_LABELS = 40
"""In a figure. The table has them all."""


def plot_effect(effect: Effect, geometry: Geometry | None = None, through: Through = None, unit: str = "") -> Figure:
    """The change of volume in per cent, and the same only where its corrected p-value is below 0.05.

    By default a volume is cut through the place of the least p-value.
    """
    fit, logs, p_map = effect.responses.cohort.fit, plain(effect.log_jacobian), plain(effect.p_map)
    maps = {
        effect.name: np.where(plain(fit.measured), logs, np.nan),
        f"where corrected p < {LEVEL}": np.where(p_map < LEVEL, logs, np.nan),
    }
    region = anatomy_of(fit)
    through = through or peak_of(plain(effect.z_map) * (p_map == p_map[region].min()), region)
    return plot_volume_change(
        maps, geometry_for(fit, geometry), unit, plain(fit.template), region, through=through, backdrop=True
    )


def add_effects(folder: ResultFolder, fit: FittedModel, shown: Presentation) -> Findings:
    if fit.atlas is None or not (effects := Effects(CohortEffects(fit))):
        return {}, {}
    geometry, rows, homes = shown.geometry, list[dict[str, Any]](), set[str]()
    for name, effect in effects.items():
        timed = name.partition(":")[0] == "time" and fit.change is not None
        row: dict[str, Any] = {"effect": name, "p_value": effect.p_value, "folder": ""}
        spread = [np.nan] * 4 if effect.columns == (0,) else effect.variability
        rows.append(
            row
            | dict(zip(("variability", "variability_low", "variability_high", "variability_p"), spread, strict=True))
        )
        if any(other.startswith(f"{name}[") for other in effects):  # its levels have the maps
            continue
        home = re.sub(r"\W+", "_", name).strip("_")[:60]
        homes.add(home := home if home and home.lower() not in map(str.lower, homes) else f"{home}_{len(rows)}")
        rows[-1]["folder"], (low, high) = f"effects/{home}", np.moveaxis(plain(effect.interval), -1, 0)
        images = {part: getattr(effect, part) for part in ("log_jacobian", "standard_error", "z_map", "p_map")}
        for part, image in (images | {"low": low, "high": high}).items():
            most = 10 * abs(np.nan_to_num(values := plain(image), posinf=0, neginf=0)).max()
            write_image(folder.image(f"effects/{home}/{part}"), values.clip(-most, most), geometry)
        figure = plot_effect(effect, geometry, shown.through, f" {shown.per_time}" * timed)
        caption = f"{_meaning(name, fit, timed)} Red is larger. Corrected for all places, p = {effect.p_value:.2g}."
        folder.add_figure(f"effects/{home}/{home}.png", figure, caption)
    folder.add_table("effects.csv", {key: [row[key] for row in rows] for key in rows[0]})
    values = {name: effect.p_value for name, effect in effects.items()}
    words = "; ".join(f"{name}: p = {p:.2g}" for name, p in values.items() if "[" not in name)
    return {"Effects": f"{words} (corrected for all places)"}, {"p_values": values}


def _meaning(name: str, fit: FittedModel, timed: bool) -> str:
    if name == "time" and timed:
        return "The drift: how the local volume changes with time, on average."
    assert fit.covariates is not None
    covariate, level = fit.covariates.terms[fit.covariates.names.index(name.removeprefix("time:" * timed))]
    levels = fit.covariates.levels[covariate]
    step = f"from {levels[0]} to {level}" if levels else "by one"
    return f"How the {'drift' if timed else 'local volume'} differs as {covariate} goes {step}, all else being equal."


def add_change(folder: ResultFolder, fit: FittedModel, shown: Presentation) -> Findings:
    if (change := fit.change) is None:
        return {}, {}
    geometry, region = shown.geometry, anatomy_of(fit) & plain(fit.measured)
    titles = {
        "rate": f"Own rate, {shown.per_time}",
        "brownian": f"Brownian, after {shown.unit_time}",
        "visit": "Error of a visit",
    }
    medians, maps = {}, {}
    for name, title in titles.items():
        sd, (low, high) = plain(change.sd[name]), np.moveaxis(plain(change.sd_intervals[name]), -1, 0)
        for end, image in {"": sd, "_low": low, "_high": high.clip(max=fit.grid.scale)}.items():
            write_image(folder.image(f"change/{name}_sd{end}"), image, geometry)
        medians[name] = [float(np.median(x[region])) for x in (sd, low, high)] if region.any() else [0.0] * 3
        maps[title] = np.where(region, sd, np.nan)
    figure = plot_maps(
        maps, geometry, f"SD ({geometry.unit})", plain(fit.template), anatomy_of(fit), through=shown.through
    )
    caption = (
        "The random part of the change: each person's own steady rate, noise that adds up, and what does not last."
    )
    folder.add_figure("change.png", figure, caption)
    words = "; ".join(f"{name} {sd:.2g} ({low:.2g} to {high:.2g})" for name, (sd, low, high) in medians.items())
    return {"Change": f"{len(change.people)} people. Median SD in {geometry.unit}: {words}"}, {"change_sd": medians}


def add_regions(folder: ResultFolder, fit: FittedModel, labels: Any, shown: Presentation) -> dict[str, str]:
    cohort = CohortEffects(fit)
    image = template_labels(cohort, labels)
    write_image(folder.image("labels"), plain(image), shown.geometry, labels=True)
    table, volumes = region_table(cohort, image), volume_table(cohort, image)
    folder.add_table("regions.csv", table.reset_index().to_dict("list"))
    names = list(volumes.index) if fit.change else np.array(shown.short_names)[volumes.index].tolist()
    folder.add_table("volumes.csv", {"subject": names} | {f"label_{x}": volumes[x] for x in volumes})
    if effects := [name.removesuffix("_percent") for name in table if name.endswith("_percent")]:
        caption = "Each effect on the volume of each label, for a unit of its covariate, with its 95% interval."
        folder.add_figure("regions.png", _plot_regions(table.iloc[:SHOWN_LABELS], effects), caption)
    return {"Regions": f"{len(table)} labels, in regions.csv and volumes.csv"}


def _plot_regions(table: Any, effects: list[str]) -> Figure:
    figure, axes = chart(top=0.2 + 0.25 * -(-len(effects) // 3))
    for i, name in enumerate(effects):
        middle, low, high = (table[f"{name}_percent{end}"] for end in ("", "_low", "_high"))
        places = np.arange(len(table)) + 0.7 * ((i + 0.5) / len(effects) - 0.5)
        axes.errorbar(places, middle, [middle - low, high - middle], fmt="o", markersize=4, label=f" {name}")
    axes.axhline(0, color="0.6", linewidth=0.7)
    axes.set_xticks(range(len(table)), table.index)
    axes.set(xlabel="label", ylabel="change of volume (%)", xlim=(-0.6, len(table) - 0.4))
    for text in figure.legend(loc="upper center", ncols=3, frameon=False).get_texts():
        text.set_parse_math(False)
    return figure
