//! The layouts, constants and byte order that the standard defines. Nothing here has state.
//!
//! Names are the standard's, without the prefix that the module path replaces:
//! `VIRTIO_NET_F_MRG_RXBUF` is [`net::MRG_RXBUF`]. A field named `type` is `type_`.

mod codes;
mod common;
mod endian;
mod feature_names;
mod layout;

pub mod balloon;
pub mod blk;
pub mod console;
pub mod fs;
pub mod gpu;
pub mod input;
pub mod mmio;
pub mod net;
pub mod ninep;
pub mod packed;
pub mod pci;
pub mod rtc;
pub mod snd;
pub mod split;
pub mod vsock;

pub use common::{
    DescriptorFlags, DeviceAddress, DeviceType, Features, InterruptCause, Notification, QueueAreas,
    QueueIndex, QueueSize, RingFormat, RingLayout, Status, Width,
};
pub use endian::{ByteOrder, Le16, Le32, Le64};
pub use layout::{Field, FieldLayout, TypeLayout, Wire};

/// The layout of every wire struct in this crate, as `virtq-emu layout` prints them.
#[doc(hidden)]
pub const STRUCTS: &[TypeLayout] = &[
    split::Descriptor::LAYOUT,
    split::RingHeader::LAYOUT,
    split::UsedElem::LAYOUT,
    packed::Descriptor::LAYOUT,
    packed::EventSuppress::LAYOUT,
    blk::Header::LAYOUT,
    blk::DiscardWriteZeroes::LAYOUT,
    blk::Config::LAYOUT,
    net::Header::LAYOUT,
    net::HeaderMrgRxbuf::LAYOUT,
    net::CtrlHeader::LAYOUT,
    net::Config::LAYOUT,
    console::Config::LAYOUT,
    console::Control::LAYOUT,
    console::Resize::LAYOUT,
    input::Config::LAYOUT,
    input::AbsInfo::LAYOUT,
    input::DevIds::LAYOUT,
    input::RawEvent::LAYOUT,
    ninep::Config::LAYOUT,
    ninep::Header::LAYOUT,
    rtc::Head::LAYOUT,
    rtc::ClockMessage::LAYOUT,
    rtc::ReqCross::LAYOUT,
    rtc::ReqSetAlarm::LAYOUT,
    rtc::ReqSetAlarmEnabled::LAYOUT,
    rtc::RespHead::LAYOUT,
    rtc::RespCfg::LAYOUT,
    rtc::RespClockCap::LAYOUT,
    rtc::RespCrossCap::LAYOUT,
    rtc::RespRead::LAYOUT,
    rtc::RespReadCross::LAYOUT,
    rtc::RespReadAlarm::LAYOUT,
    snd::Config::LAYOUT,
    snd::RawEvent::LAYOUT,
    snd::QueryInfo::LAYOUT,
    snd::RawJackInfo::LAYOUT,
    snd::JackRemap::LAYOUT,
    snd::PcmHeader::LAYOUT,
    snd::PcmInfo::LAYOUT,
    snd::PcmSetParams::LAYOUT,
    snd::PcmStatus::LAYOUT,
    snd::ChmapInfo::LAYOUT,
    fs::Config::LAYOUT,
    fs::InHeader::LAYOUT,
    fs::OutHeader::LAYOUT,
    balloon::Config::LAYOUT,
    balloon::Stat::LAYOUT,
    vsock::Config::LAYOUT,
    vsock::Header::LAYOUT,
    vsock::Event::LAYOUT,
    gpu::Config::LAYOUT,
    gpu::Header::LAYOUT,
    gpu::RawRect::LAYOUT,
    gpu::DisplayOne::LAYOUT,
    gpu::RespDisplayInfo::LAYOUT,
    gpu::GetEdid::LAYOUT,
    gpu::RespEdid::LAYOUT,
    gpu::ResourceCreate2d::LAYOUT,
    gpu::ResourceUnref::LAYOUT,
    gpu::ResourceAttachBacking::LAYOUT,
    gpu::MemEntry::LAYOUT,
    gpu::TransferToHost2d::LAYOUT,
    gpu::SetScanout::LAYOUT,
    gpu::ResourceFlush::LAYOUT,
    gpu::UpdateCursor::LAYOUT,
];
