//! The cases.

mod backward;
mod forward;
mod heads;
mod patterns;
mod property;
mod quantised;
mod serving;
mod stored;

pub use property::property_cases;
pub use stored::sample;

use crate::Case;

/// A named case, made when it is needed.
pub struct Entry {
    /// `group/what-it-pins`.
    pub name: String,
    make: Box<dyn Fn() -> Case + Send + Sync>,
}

impl Entry {
    /// The case.
    pub fn case(&self) -> Case {
        (self.make)()
    }
}

#[derive(Default)]
struct Table {
    group: &'static str,
    entries: Vec<Entry>,
}

impl Table {
    fn add<C: Into<Case>>(&mut self, name: impl std::fmt::Display, make: impl Fn() -> C + Send + Sync + 'static) {
        self.entries.push(Entry { name: format!("{}/{name}", self.group), make: Box::new(move || make().into()) });
    }
}

/// Every fixed case.
pub fn table() -> Vec<Entry> {
    type Fill = fn(&mut Table);
    let groups: [(&str, Fill); _] = [
        ("stored", stored::cases),
        ("masks", forward::masks),
        ("range", forward::range),
        ("shapes", forward::shapes),
        ("layouts", forward::layouts),
        ("cuts", forward::cuts),
        ("paged", serving::paged),
        ("splits", serving::splits),
        ("append", serving::append),
        ("faults", serving::faults),
        ("backward", backward::cases),
        ("bias", patterns::bias),
        ("boolean", patterns::boolean),
        ("positions", patterns::positions),
        ("wide", heads::wide),
        ("latent", heads::latent),
        ("8-bit", quantised::cases),
    ];
    let mut table = Table::default();
    for (group, fill) in groups {
        table.group = group;
        fill(&mut table);
    }
    table.entries
}
