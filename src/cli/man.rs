//! `zso man`: the man pages, from the one definition of the commands.

use std::path::Path;
use std::{fs, io};

use anyhow::Context;
use clap::Command;
use clap_mangen::Man;

use super::{Result, output};

pub fn execute(zso: Command, dir: &Path) -> Result {
    // roff would join the lines of the closing text, which are laid out by hand.
    let zso = zso.disable_help_subcommand(true);
    let closing = zso.get_after_help().map(ToString::to_string);
    let mut zso = zso.after_help(None::<&str>);
    zso.build();

    let write_all = || {
        fs::create_dir_all(dir)?;
        write(&zso, closing.as_deref(), dir)?;
        (zso.get_subcommands()).try_for_each(|command| write(command, None, dir))
    };
    write_all().with_context(|| format!("cannot write to {}", dir.display()))?;
    let pages = zso.get_subcommands().count() + 1;
    output::note(format_args!("wrote {pages} pages to {}", dir.display()));
    Ok(())
}

fn write(command: &Command, closing: Option<&str>, dir: &Path) -> io::Result<()> {
    let man = Man::new(command.clone()).source(concat!("zso ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    if let Some(text) = closing {
        let text = text.replace('-', r"\-");
        page.extend(format!(".SH NOTES\n.nf\n{text}\n.fi\n").bytes());
    }
    fs::write(dir.join(man.get_filename()), page)
}
