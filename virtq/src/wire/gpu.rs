//! The display, in its 2D mode (§5.7).
//!
//! The standard gives it no legacy form. Its messages and configuration are little-endian on a
//! legacy transport too, as in QEMU.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Features, Le32, Le64, QueueIndex};

/// The queue for every command but the cursor's.
pub const CONTROLQ: QueueIndex = QueueIndex(0);
/// The queue for [`UpdateCursor`].
pub const CURSORQ: QueueIndex = QueueIndex(1);

/// The maximum number of scanouts.
pub const MAX_SCANOUTS: usize = 16;
/// The maximum length of an EDID in bytes: 8 blocks.
pub const MAX_EDID_LEN: usize = 1024;
/// The feature with which the device answers [`Header::GET_EDID`].
pub const EDID: Features = Features::bit(1);
/// The size of a cursor's image.
pub const CURSOR_SIZE: Size = Size::new(64, 64);

/// The id of a display output. Every device has scanout 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scanout(pub u8);

impl fmt::Display for Scanout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A colour. Its bytes are blue, green, red and alpha, on every CPU.
///
/// ```
/// # use zerocopy::IntoBytes;
/// assert_eq!(virtq::gpu::Pixel::rgb(1, 2, 3).as_bytes(), [3, 2, 1, 255]);
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Pixel(u32);

impl Pixel {
    /// An opaque colour.
    #[inline]
    pub const fn rgb(red: u8, green: u8, blue: u8) -> Self {
        Self::rgba(red, green, blue, u8::MAX)
    }

    /// A colour with an opacity, which only a cursor uses. The default is all zeroes: black on a
    /// screen, and transparent in a cursor.
    #[inline]
    pub const fn rgba(red: u8, green: u8, blue: u8, alpha: u8) -> Self {
        Self(u32::from_ne_bytes([blue, green, red, alpha]))
    }

    /// Red, green, blue and alpha.
    #[inline]
    pub const fn to_rgba(self) -> [u8; 4] {
        let [blue, green, red, alpha] = self.0.to_ne_bytes();
        [red, green, blue, alpha]
    }
}

impl fmt::Debug for Pixel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{:08x}", u32::from_be_bytes(self.to_rgba()))
    }
}

/// A position, in pixels right and down from the top left corner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Point {
    /// The column.
    pub x: i32,
    /// The row.
    pub y: i32,
}

impl Point {
    /// Column `x` of row `y`.
    pub const fn new(x: i32, y: i32) -> Self {
        Self { x, y }
    }
}

/// A size in pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// The number of columns.
    pub width: u32,
    /// The number of rows.
    pub height: u32,
}

impl Size {
    /// `width` columns of `height` rows.
    pub const fn new(width: u32, height: u32) -> Self {
        Self { width, height }
    }

    /// The length of an image of this size, unless it is empty or 4 GiB or more.
    pub fn byte_len(self) -> Option<u32> {
        let pixels = self.width.checked_mul(self.height).filter(|&pixels| pixels != 0)?;
        pixels.checked_mul(size_of::<Pixel>() as u32)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

/// A rectangle of pixels. Any four values are valid, and no method overflows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rect {
    /// The first column.
    pub x: u32,
    /// The first row.
    pub y: u32,
    /// The number of columns.
    pub width: u32,
    /// The number of rows.
    pub height: u32,
}

impl Rect {
    /// The rectangle whose top left corner is at `x` and `y`.
    pub const fn new(x: u32, y: u32, width: u32, height: u32) -> Self {
        Self { x, y, width, height }
    }

    /// Its width and height.
    pub const fn size(self) -> Size {
        Size::new(self.width, self.height)
    }

    /// Whether it has no pixels.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.width == 0 || self.height == 0
    }

    /// Whether it lies within an image of `size`.
    pub fn is_within(self, size: Size) -> bool {
        let fits = |start: u32, len, limit| start.checked_add(len).is_some_and(|end| end <= limit);
        fits(self.x, self.width, size.width) && fits(self.y, self.height, size.height)
    }
}

impl From<Size> for Rect {
    #[inline]
    fn from(size: Size) -> Self {
        Self::new(0, 0, size.width, size.height)
    }
}

impl fmt::Display for Rect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at ({}, {})", self.size(), self.x, self.y)
    }
}

impl From<Rect> for RawRect {
    #[inline(always)]
    fn from(Rect { x, y, width, height }: Rect) -> Self {
        Self {
            x: Le32::new(x),
            y: Le32::new(y),
            width: Le32::new(width),
            height: Le32::new(height),
        }
    }
}

impl From<RawRect> for Rect {
    fn from(area: RawRect) -> Self {
        Self::new(area.x.get(), area.y.get(), area.width.get(), area.height.get())
    }
}

crate::wire_struct! {
    /// The device's configuration.
    #[doc(alias = "virtio_gpu_config")]
    #[repr(C, align(4))]
    pub struct Config: size 16, align 4 {
        /// The pending events. The driver only reads it.
        0 => events_read: Le32 { DISPLAY = Config::EVENT_DISPLAY },
        /// Writing ones clears those events.
        4 => events_clear: Le32,
        /// From 1 to [`MAX_SCANOUTS`].
        8 => num_scanouts: Le32,
        /// The number of 3D capability sets.
        12 => num_capsets: Le32,
    }

    /// The start of every command and reply.
    #[doc(alias = "virtio_gpu_ctrl_hdr")]
    #[repr(C, align(8))]
    pub struct Header: size 24, align 8 {
        /// One of this struct's command or response types.
        0 => type_: Le32,
        /// A response repeats its command's.
        4 => flags: Le32 { FENCE = Header::FENCE },
        /// With [`Header::FENCE`], a response repeats its command's.
        8 => fence_id: Le64,
        /// The 3D context.
        16 => ctx_id: Le32,
        /// The 3D context's ring.
        20 => ring_idx: u8,
        /// Zero.
        21 => padding: [u8; 3],
    }

    /// A [`Rect`] in a message.
    #[doc(alias = "virtio_gpu_rect")]
    #[repr(C, align(4))]
    pub struct RawRect: size 16, align 4 {
        /// The first column.
        0 => x: Le32,
        /// The first row.
        4 => y: Le32,
        /// The number of columns.
        8 => width: Le32,
        /// The number of rows.
        12 => height: Le32,
    }

    /// The preferred mode of a scanout.
    #[doc(alias = "virtio_gpu_display_one")]
    #[repr(C, align(4))]
    pub struct DisplayOne: size 24, align 4 {
        /// Its size, and its position relative to the other scanouts.
        0 => r: RawRect,
        /// 0 if no monitor is connected.
        16 => enabled: Le32,
        /// Zero.
        20 => flags: Le32,
    }

    /// The reply to [`Header::GET_DISPLAY_INFO`].
    #[doc(alias = "virtio_gpu_resp_display_info")]
    #[repr(C, align(8))]
    pub struct RespDisplayInfo: size 408, align 8 {
        /// [`Header::OK_DISPLAY_INFO`].
        0 => hdr: Header,
        /// One for each scanout.
        24 => pmodes: [DisplayOne; MAX_SCANOUTS],
    }

    /// A request for a scanout's EDID.
    #[doc(alias = "virtio_gpu_cmd_get_edid")]
    #[repr(C, align(8))]
    pub struct GetEdid: size 32, align 8 {
        /// [`Header::GET_EDID`].
        0 => hdr: Header,
        /// The scanout.
        24 => scanout: Le32,
        /// Zero.
        28 => padding: Le32,
    }

    /// The response to a [`GetEdid`].
    #[doc(alias = "virtio_gpu_resp_edid")]
    #[repr(C, align(8))]
    pub struct RespEdid: size 1056, align 8 {
        /// [`Header::OK_EDID`].
        0 => hdr: Header,
        /// The number of valid bytes in `edid`.
        24 => size: Le32,
        /// Zero.
        28 => padding: Le32,
        /// The EDID.
        32 => edid: [u8; MAX_EDID_LEN],
    }

    /// Creates a resource: an image in the host's memory.
    #[doc(alias = "virtio_gpu_resource_create_2d")]
    #[repr(C, align(8))]
    pub struct ResourceCreate2d: size 40, align 8 {
        /// [`Header::RESOURCE_CREATE_2D`].
        0 => hdr: Header,
        /// Any id that is neither 0 nor in use.
        24 => resource_id: Le32,
        /// One of this type's constants.
        28 => format: Le32,
        /// The number of columns.
        32 => width: Le32,
        /// The number of rows.
        36 => height: Le32,
    }

    /// Destroys a resource. The command that detaches its backing has the same layout.
    #[doc(alias = "virtio_gpu_resource_unref", alias = "virtio_gpu_resource_detach_backing")]
    #[repr(C, align(8))]
    pub struct ResourceUnref: size 32, align 8 {
        /// [`Header::RESOURCE_UNREF`] or [`Header::RESOURCE_DETACH_BACKING`].
        0 => hdr: Header,
        /// The resource.
        24 => resource_id: Le32,
        /// Zero.
        28 => padding: Le32,
    }

    /// Attaches a resource's backing: the guest memory that transfers read.
    #[doc(alias = "virtio_gpu_resource_attach_backing")]
    #[repr(C, align(8))]
    pub struct ResourceAttachBacking: size 32, align 8 {
        /// [`Header::RESOURCE_ATTACH_BACKING`].
        0 => hdr: Header,
        /// The resource.
        24 => resource_id: Le32,
        /// The number of [`MemEntry`] structs that follow.
        28 => nr_entries: Le32,
    }

    /// One contiguous range of a resource's backing.
    #[doc(alias = "virtio_gpu_mem_entry")]
    #[repr(C, align(8))]
    pub struct MemEntry: size 16, align 8 {
        /// Its device address.
        0 => addr: Le64,
        /// Its length in bytes.
        8 => length: Le32,
        /// Zero.
        12 => padding: Le32,
    }

    /// Copies part of a resource from its backing.
    #[doc(alias = "virtio_gpu_transfer_to_host_2d")]
    #[repr(C, align(8))]
    pub struct TransferToHost2d: size 56, align 8 {
        /// [`Header::TRANSFER_TO_HOST_2D`].
        0 => hdr: Header,
        /// The rectangle to copy.
        24 => r: RawRect,
        /// The byte offset of its first pixel in the backing.
        40 => offset: Le64,
        /// The resource.
        48 => resource_id: Le32,
        /// Zero.
        52 => padding: Le32,
    }

    /// Shows part of a resource on a scanout.
    #[doc(alias = "virtio_gpu_set_scanout")]
    #[repr(C, align(8))]
    pub struct SetScanout: size 48, align 8 {
        /// [`Header::SET_SCANOUT`].
        0 => hdr: Header,
        /// The rectangle to show.
        24 => r: RawRect,
        /// The scanout.
        40 => scanout_id: Le32,
        /// The resource, or 0 to disable the scanout.
        44 => resource_id: Le32,
    }

    /// Redraws part of a resource on each scanout that shows it.
    #[doc(alias = "virtio_gpu_resource_flush")]
    #[repr(C, align(8))]
    pub struct ResourceFlush: size 48, align 8 {
        /// [`Header::RESOURCE_FLUSH`].
        0 => hdr: Header,
        /// The rectangle to redraw.
        24 => r: RawRect,
        /// The resource.
        40 => resource_id: Le32,
        /// Zero.
        44 => padding: Le32,
    }

    /// Moves a scanout's cursor, and optionally sets its image.
    #[doc(alias = "virtio_gpu_update_cursor")]
    #[repr(C, align(8))]
    pub struct UpdateCursor: size 56, align 8 {
        /// [`Header::MOVE_CURSOR`] or [`Header::UPDATE_CURSOR`].
        0 => hdr: Header,
        /// The scanout.
        24 => scanout_id: Le32,
        /// Its column.
        28 => x: Le32,
        /// Its row.
        32 => y: Le32,
        /// Zero.
        36 => reserved: Le32,
        /// The image. 0 hides the cursor.
        40 => resource_id: Le32,
        /// The column of the hot spot in the image.
        44 => hot_x: Le32,
        /// The row of the hot spot in the image.
        48 => hot_y: Le32,
        /// Zero.
        52 => padding: Le32,
    }
}

impl Config {
    /// The display configuration has changed.
    pub const EVENT_DISPLAY: u32 = 1;
}

impl Header {
    /// Requests a [`RespDisplayInfo`].
    pub const GET_DISPLAY_INFO: u32 = 0x100;
    /// Starts a [`ResourceCreate2d`].
    pub const RESOURCE_CREATE_2D: u32 = 0x101;
    /// Starts a [`ResourceUnref`] that destroys the resource.
    #[doc(alias = "VIRTIO_GPU_CMD_RESOURCE_UNREF")]
    pub const RESOURCE_UNREF: u32 = 0x102;
    /// Starts a [`SetScanout`].
    pub const SET_SCANOUT: u32 = 0x103;
    /// Starts a [`ResourceFlush`].
    pub const RESOURCE_FLUSH: u32 = 0x104;
    /// Starts a [`TransferToHost2d`].
    pub const TRANSFER_TO_HOST_2D: u32 = 0x105;
    /// Starts a [`ResourceAttachBacking`].
    pub const RESOURCE_ATTACH_BACKING: u32 = 0x106;
    /// Starts a [`ResourceUnref`] that only detaches the backing.
    pub const RESOURCE_DETACH_BACKING: u32 = 0x107;
    /// A [`GetEdid`].
    pub const GET_EDID: u32 = 0x10a;
    /// Starts an [`UpdateCursor`].
    pub const UPDATE_CURSOR: u32 = 0x300;
    /// Starts an [`UpdateCursor`] of which only the position is used.
    pub const MOVE_CURSOR: u32 = 0x301;

    /// The command succeeded.
    pub const OK_NODATA: u32 = 0x1100;
    /// Starts a [`RespDisplayInfo`].
    pub const OK_DISPLAY_INFO: u32 = 0x1101;
    /// Success, in a [`RespEdid`].
    pub const OK_EDID: u32 = 0x1104;
    /// The command failed.
    pub const ERR_UNSPEC: u32 = 0x1200;
    /// The host is out of memory.
    pub const ERR_OUT_OF_MEMORY: u32 = 0x1201;
    /// There is no such scanout.
    pub const ERR_INVALID_SCANOUT_ID: u32 = 0x1202;
    /// The resource does not exist, or its id is already in use.
    pub const ERR_INVALID_RESOURCE_ID: u32 = 0x1203;
    /// Another field is invalid.
    pub const ERR_INVALID_PARAMETER: u32 = 0x1205;

    /// A flag: respond only once the command has been executed.
    pub const FENCE: u32 = 1;

    /// A header with no flags.
    pub fn new(type_: u32) -> Self {
        Self { type_: Le32::new(type_), ..Self::default() }
    }

    /// Whether it has [`Header::FENCE`].
    pub fn is_fenced(&self) -> bool {
        self.flags.get() & Self::FENCE != 0
    }
}

/// Each format is named for its four bytes, in the order of their addresses. `X` is unused.
impl ResourceCreate2d {
    /// A [`Pixel`].
    pub const B8G8R8A8_UNORM: u32 = 1;
    /// A [`Pixel`] that is always opaque.
    pub const B8G8R8X8_UNORM: u32 = 2;
    /// Alpha, red, green, blue.
    pub const A8R8G8B8_UNORM: u32 = 3;
    /// Unused, red, green, blue.
    pub const X8R8G8B8_UNORM: u32 = 4;
    /// Red, green, blue, alpha.
    pub const R8G8B8A8_UNORM: u32 = 67;
    /// Unused, blue, green, red.
    pub const X8B8G8R8_UNORM: u32 = 68;
    /// Alpha, blue, green, red.
    pub const A8B8G8R8_UNORM: u32 = 121;
    /// Red, green, blue, unused.
    pub const R8G8B8X8_UNORM: u32 = 134;
}
