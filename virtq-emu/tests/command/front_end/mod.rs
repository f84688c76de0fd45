//! The vhost-user front end, as a library and in the command, against back ends that misbehave.

mod commands;
mod mock;
mod mock_process;
mod probe;
mod probe_campaign;
mod probe_process;
mod remote;
