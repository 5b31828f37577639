//! Names as text. PostgreSQL stores a name in the encoding of the database that it was typed in.

/// A server encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding(&'static encoding_rs::Encoding);

/// Each has the number that `pg_database.encoding` holds. `SQL_ASCII` says nothing about the bytes, and `EUC_TW`,
/// `EUC_JIS_2004` and `MULE_INTERNAL` have no decoder.
static SERVER_ENCODINGS: [(u32, &encoding_rs::Encoding); 31] = [
    (1, encoding_rs::EUC_JP),
    (2, encoding_rs::GBK),
    (3, encoding_rs::EUC_KR),
    (6, encoding_rs::UTF_8),
    (8, encoding_rs::WINDOWS_1252),
    (9, encoding_rs::ISO_8859_2),
    (10, encoding_rs::ISO_8859_3),
    (11, encoding_rs::ISO_8859_4),
    (12, encoding_rs::WINDOWS_1254),
    (13, encoding_rs::ISO_8859_10),
    (14, encoding_rs::ISO_8859_13),
    (15, encoding_rs::ISO_8859_14),
    (16, encoding_rs::ISO_8859_15),
    (17, encoding_rs::ISO_8859_16),
    (18, encoding_rs::WINDOWS_1256),
    (19, encoding_rs::WINDOWS_1258),
    (20, encoding_rs::IBM866),
    (21, encoding_rs::WINDOWS_874),
    (22, encoding_rs::KOI8_R),
    (23, encoding_rs::WINDOWS_1251),
    (24, encoding_rs::WINDOWS_1252),
    (25, encoding_rs::ISO_8859_5),
    (26, encoding_rs::ISO_8859_6),
    (27, encoding_rs::ISO_8859_7),
    (28, encoding_rs::ISO_8859_8),
    (29, encoding_rs::WINDOWS_1250),
    (30, encoding_rs::WINDOWS_1253),
    (31, encoding_rs::WINDOWS_1254),
    (32, encoding_rs::WINDOWS_1255),
    (33, encoding_rs::WINDOWS_1257),
    (34, encoding_rs::KOI8_U),
];

impl Encoding {
    /// The encoding with this number in `pg_database`, if it can be decoded.
    pub fn from_number(number: u32) -> Option<Encoding> {
        SERVER_ENCODINGS.iter().find(|(known, _)| *known == number).map(|&(_, encoding)| Encoding(encoding))
    }

    /// The encoding to read a name in that any database may have written, such as that of a restore point.
    /// `databases` are the cluster's encodings, as far as they are known.
    pub fn of_shared_name(name: &[u8], databases: impl IntoIterator<Item = Encoding>) -> Encoding {
        let mut candidates = [Encoding(encoding_rs::UTF_8)].into_iter().chain(databases);
        let is_valid = |encoding: &Encoding| {
            encoding.0.decode_without_bom_handling_and_without_replacement(name).is_some()
        };
        candidates.find(is_valid).unwrap_or(Encoding(encoding_rs::WINDOWS_1252))
    }

    /// The name as text.
    pub fn decode(self, name: &[u8]) -> String {
        self.0.decode_without_bom_handling(name).0.into_owned()
    }

    /// Whether a database in some encoding stores `text` as `name`.
    pub fn any_spells(name: &[u8], text: &str) -> bool {
        SERVER_ENCODINGS
            .iter()
            .any(|&(_, encoding)| Encoding::of_shared_name(name, [Encoding(encoding)]).decode(name) == text)
    }
}
