//! The key `needs`: its names, and the checks that they can all run at once.

use std::collections::{HashMap, HashSet};

use crate::config::error::{Diagnostic, quoted};
use crate::config::model::{AppConfig, AppName};
use crate::config::parse::name;
use crate::config::parse::value::{self, Value};
use crate::config::spelling::suggest;

/// The most apps that one can need, directly or not. It bounds the work of each wake.
const MOST: usize = 100;

pub fn parse(value: &Value) -> Result<Vec<AppName>, Diagnostic> {
    let mut names = Vec::new();
    for item in value::items(value) {
        let name = value::text(item)?;
        name::check(&name).map_err(|error| error.at(item.span().start))?;
        names.push(AppName::from(&*name));
    }
    names.sort();
    names.dedup();
    Ok(names)
}

/// The first app whose `needs` cannot be met, and why.
pub fn check(apps: &[AppConfig]) -> Result<(), (usize, Diagnostic)> {
    let dependents = || (0..apps.len()).filter(|&index| !apps[index].settings.needs.is_empty());
    if dependents().next().is_none() {
        return Ok(());
    }
    let by_name: HashMap<&str, usize> = apps.iter().map(|app| &*app.name).zip(0..).collect();
    for index in dependents() {
        let mut names = apps[index].settings.needs.iter();
        if let Some(name) = names.find(|name| !by_name.contains_key(name.as_str())) {
            let error = Diagnostic::new(format!("there is no app {}", quoted(name)));
            let known = apps.iter().map(|app| &*app.name);
            return Err((index, suggest(error, name, known)));
        }
    }
    dependents().try_for_each(|index| check_group(index, apps, &by_name).map_err(|it| (index, it)))
}

fn check_group(
    first: usize,
    apps: &[AppConfig],
    by_name: &HashMap<&str, usize>,
) -> Result<(), Diagnostic> {
    // Each app, with the place of the one through which it is needed.
    let (mut group, mut seen) = (vec![(first, None)], HashSet::new());
    let mut holders = HashMap::new();
    let mut place = 0;
    while let Some(&(index, _)) = group.get(place) {
        let app = &apps[index];
        if let Some(name) = &app.settings.exclusive
            && let Some(other) = holders.insert(name, &app.name)
        {
            let (one, name) = (&app.name, quoted(name));
            let cause = format!("{other} and {one} take turns at {name}, so they cannot both run");
            return Err(Diagnostic::new(cause).hint("take exclusive from one of them"));
        }
        for needed in app.settings.needs.iter().map(|name| by_name[name.as_str()]) {
            if needed == first {
                let way_back = std::iter::successors(Some(place), |&place| group[place].1);
                let mut names = Vec::from_iter(way_back.map(|it| &*apps[group[it].0].name));
                names.reverse();
                let (chain, name) = (names.join(" -> "), &apps[first].name);
                let cause = format!("it makes a loop: {chain} -> {name}");
                return Err(Diagnostic::new(cause));
            }
            group.extend(seen.insert(needed).then_some((needed, Some(place))));
        }
        if seen.len() > MOST {
            let cause = format!("it needs more than {MOST} apps, directly or not");
            return Err(Diagnostic::new(cause));
        }
        place += 1;
    }
    Ok(())
}
