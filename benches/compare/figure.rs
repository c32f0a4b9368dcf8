//! What a row finds, and whether that meets its target.

use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub figures: Vec<Figure>,
    pub tables: Vec<Table>,
    /// Targets for what the tables show. The manual leaves these out.
    pub checks: Vec<Figure>,
    /// For the plot, beside those that are made from the figures.
    pub panels: Vec<Panel>,
}

impl Findings {
    pub fn extend(&mut self, more: Findings) {
        self.figures.extend(more.figures);
        self.tables.extend(more.tables);
        self.checks.extend(more.checks);
        self.panels.extend(more.panels);
    }
}

impl From<Vec<Figure>> for Findings {
    fn from(figures: Vec<Figure>) -> Findings {
        Findings {
            figures,
            ..Findings::default()
        }
    }
}

impl From<Table> for Findings {
    fn from(table: Table) -> Findings {
        Findings {
            tables: vec![table],
            ..Findings::default()
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Table {
    pub title: String,
    pub head: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Panel {
    pub title: String,
    /// The first is zso's.
    pub bars: Vec<Series>,
}

/// One value for each round.
#[derive(Clone, Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub rounds: Vec<f64>,
}

impl Series {
    pub fn new(name: &str, rounds: Vec<f64>) -> Series {
        let name = name.into();
        Series { name, rounds }
    }

    pub fn median(&self) -> f64 {
        median(&self.rounds)
    }

    /// What is left of each round after that of `base`.
    pub fn above(&self, base: &Series) -> Series {
        let pairs = self.rounds.iter().zip(&base.rounds);
        Series::new(&self.name, pairs.map(|(own, base)| own - base).collect())
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Target {
    pub fn is_met_by(self, value: f64) -> bool {
        match self {
            Target::AtMost(limit) => value <= limit,
            Target::AtLeast(limit) => value >= limit,
        }
    }

    /// How many times better than the target a value is; under 1 if it misses.
    pub fn margin(self, value: f64) -> f64 {
        match self {
            Target::AtMost(_) if value <= 0.0 => f64::INFINITY,
            Target::AtMost(limit) => limit / value,
            Target::AtLeast(limit) => value / limit,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub what: String,
    pub unit: String,
    pub zso: Series,
    /// With one, the target is for the ratio to it.
    pub reference: Option<Series>,
    pub others: Vec<Series>,
    pub target: Target,
}

impl Figure {
    pub fn new(what: &str, unit: &str, zso: &Series, target: Target) -> Figure {
        Figure {
            what: what.into(),
            unit: unit.into(),
            zso: zso.clone(),
            reference: None,
            others: Vec::new(),
            target,
        }
    }

    /// Of one value.
    pub fn at_most(what: &str, unit: &str, value: f64, limit: f64) -> Figure {
        Figure::new(
            what,
            unit,
            &Series::new("zso", vec![value]),
            Target::AtMost(limit),
        )
    }

    /// zso, the reference and the others.
    pub fn contenders(&self) -> impl Iterator<Item = &Series> {
        [&self.zso]
            .into_iter()
            .chain(&self.reference)
            .chain(&self.others)
    }

    pub fn against(mut self, reference: &Series) -> Figure {
        self.reference = Some(reference.clone());
        self
    }

    pub fn beside(mut self, others: &[Series]) -> Figure {
        self.others.extend_from_slice(others);
        self
    }

    /// Of what the target is for. A ratio is taken within each round.
    pub fn spread(&self) -> Spread {
        let Some(reference) = &self.reference else {
            return Spread::of(&self.zso.rounds);
        };
        // Noise can put an overhead below zero; no figure is a fraction of that.
        let ratio = |(own, other): (&f64, &f64)| own / other.max(0.0);
        let pairs = self.zso.rounds.iter().zip(&reference.rounds);
        Spread::of(&pairs.map(ratio).collect::<Vec<_>>())
    }

    pub fn is_met(&self) -> bool {
        self.target.is_met_by(self.spread().median)
    }
}

pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: &[f64]) -> Spread {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        Spread {
            low: sorted[0],
            median: sorted[last / 2].midpoint(sorted[last.div_ceil(2)]),
            high: sorted[last],
        }
    }
}

pub fn median(values: &[f64]) -> f64 {
    Spread::of(values).median
}
