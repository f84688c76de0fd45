//! The monitor presets: that each shows its monitor's behaviour, and that every driver works on it.

mod behaviour;
mod drivers;
mod fixture;
mod regressions;
