//! Choosing how the device behaves.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use virtq_emu::Personality;
use virtq_emu::faults::{Fault, Quirk};
use virtq_emu::transport::vhost_user::unavailable;

#[derive(clap::Args)]
#[group(id = "behaviour")]
pub struct Args {
    /// The quirks to enable and faults to inject, separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = build_parser())]
    personality: Vec<Personality>,

    /// The seed of the personality's choices
    #[arg(long, value_name = "N", default_value_t = 0, requires = "personality")]
    seed: u64,

    /// Serve N requests correctly before each injected fault
    #[arg(long, value_name = "N", requires = "personality")]
    after: Option<u64>,
}

impl Args {
    pub fn combine(&self) -> Personality {
        let all = self.personality.iter().fold(Personality::default(), |all, &one| all.with(one));
        self.after.into_iter().fold(all.seed(self.seed), Personality::after)
    }
}

/// Each name, with its meaning and its help.
fn list_choices() -> impl Iterator<Item = (String, Personality, &'static str)> {
    // QEMU reads the configuration once, so this fault would survive every reset.
    let hostile = Personality::hostile(0).without(Fault::GarbageConfig);
    let [awkward, hostile] = [
        ("awkward".into(), Personality::awkward(0), "Has the four legal quirks that follow."),
        ("hostile".into(), hostile, "Selects one of the request faults at each reset."),
    ];
    let quirks = Quirk::ALL.iter().map(|&value| (value.to_string(), value.into(), value.summary()));
    let faults = Fault::ALL.iter().map(|&value| (value.to_string(), value.into(), value.summary()));
    let all = [awkward].into_iter().chain(quirks).chain([hostile]).chain(faults);
    all.filter(|(_, choice, _)| choice.without(unavailable()) != Personality::default())
}

fn build_parser() -> impl TypedValueParser<Value = Personality> {
    let names = list_choices().map(|(name, _, help)| PossibleValue::new(name).help(help));
    PossibleValuesParser::new(names).map(|name| {
        list_choices()
            .find(|choice| choice.0 == name)
            .map_or_else(Personality::default, |choice| choice.1)
    })
}
