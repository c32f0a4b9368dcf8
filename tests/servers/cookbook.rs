//! The recipes of docs/recipes.md, read from the page itself.

use crate::site::Site;

const PAGE: &str = include_str!("../../docs/recipes.md");

/// Each heading with its block of TOML.
pub fn recipes() -> impl Iterator<Item = (&'static str, &'static str)> {
    PAGE.split("\n## ").skip(1).map(|section| {
        let (heading, text) = section.split_once('\n').unwrap();
        let [_, block] = text.split("```toml\n").collect::<Vec<_>>()[..] else {
            panic!("{heading:?} does not have exactly one block of TOML");
        };
        (heading, block.split_once("```").unwrap().0)
    })
}

#[track_caller]
pub fn recipe(heading: &str) -> &'static str {
    let found = recipes().find(|&(name, _)| name == heading);
    found.expect("no such recipe").1
}

/// `toml` with another value for a key that it has.
#[track_caller]
pub fn with_key(toml: &str, key: &str, value: &str) -> String {
    let start = format!("{key} = ");
    let line = toml.lines().find(|line| line.starts_with(&start));
    toml.replace(line.expect("no such key"), &format!("{start}{value}"))
}

impl Site {
    /// A recipe on the site's own address.
    #[track_caller]
    pub fn recipe(&self, heading: &str) -> String {
        with_key(recipe(heading), "listen", &format!("'{}'", self.web))
    }

    /// Starts zso on a file with one app.
    #[track_caller]
    pub fn start_with(&self, toml: &str) {
        self.project.configure(toml);
        self.project.zso("check").succeeds();
        self.project.start();
    }

    /// Runs a client, which must succeed at its first try, and returns what it printed.
    #[track_caller]
    pub fn output_of(&self, script: &str) -> String {
        let printed = self.project.shell(script).succeeds().stdout;
        printed.trim_end().to_owned()
    }
}
