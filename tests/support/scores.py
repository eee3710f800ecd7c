"""Simulated tables of scores."""

import csv
import io

import numpy as np
import openpyxl

from steelyard.agreement import Catalog, Column, ScoreTable, clean


def simulate(noises, models=30, empty=0.0, seed=0, source="own.csv", from_user=True):
    """One benchmark for each name in `noises`: the models' ability, plus that much noise."""
    ability = np.random.default_rng(0).normal(size=(models, 1))
    generator = np.random.default_rng([1, seed])
    scores = ability + generator.normal(size=(models, len(noises))) * list(noises.values())
    scores[generator.random(scores.shape) < empty] = np.nan
    columns = tuple(Column(name, source, from_user=from_user) for name in noises)
    return ScoreTable(tuple(f"net-{i:03}" for i in range(models)), columns, scores.round(3))


def catalog(models=30, empty=0.0):
    """Three members, each from its own source, and a suite of four noisier sub-scores."""
    groups = [{"quiz": 0.3}, {"essay": 0.4}, {"chat": 0.5}, {f"sub{i}": 1.0 for i in range(4)}]
    tables = [
        simulate(noises, models, empty, 10 + i, f"source{i}", from_user=False)
        for i, noises in enumerate(groups)
    ]
    return Catalog("simulated", tuple(tables), ("quiz", "essay", "chat"), 2)


def save(table, path, seed=None):
    """As wide CSV; with a seed, the rows and the columns are shuffled."""
    order = np.arange if seed is None else np.random.default_rng(seed).permutation
    rows, columns = order(len(table.models)), order(len(table.columns))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["model", *(table.benchmarks[j] for j in columns)])
        for i in rows:
            cells = ("" if np.isnan(score) else score for score in table.scores[i, columns])
            writer.writerow([table.models[i], *cells])
    return path


def wide_csv(table):
    return clean(table).wide_csv()


def workbook(**tabs):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, lines in tabs.items():
        tab = book.create_sheet(name)
        for line in lines:
            tab.append(line)
        for cell in (cell for row in tab.iter_rows() for cell in row):
            if isinstance(cell.value, float) and cell.value < 1:
                cell.number_format = "0.0%"
    book.save(data := io.BytesIO())
    return data.getvalue()
