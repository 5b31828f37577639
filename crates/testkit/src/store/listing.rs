//! Shortens a page of a listing.
//!
//! The request cannot be given a `max-keys`, because its query is signed. So the reply is cut instead, and
//! given the token with which MinIO continues after a name: that name in Base64. Azurite takes the name as it is.

use base64::prelude::{BASE64_STANDARD, Engine};

/// The page with only its first `limit` objects and prefixes, or `None` if it has no more than that.
pub(super) fn shorten(page: &str, limit: usize) -> Option<String> {
    let mut page = page.to_owned();
    let mut entries = Vec::new();
    let kinds = [("Contents", "Key"), ("CommonPrefixes", "Prefix"), ("Blob", "Name"), ("BlobPrefix", "Name")];
    for (tag, name_tag) in kinds {
        while let Some(entry) = cut_element(&mut page, tag) {
            entries.push((cut_element(&mut entry.clone(), name_tag)?, format!("<{tag}>{entry}</{tag}>")));
        }
    }
    let limit = limit.max(1);
    if entries.len() <= limit {
        return None;
    }
    entries.sort();
    entries.truncate(limit);
    for tag in ["IsTruncated", "KeyCount", "NextContinuationToken", "NextMarker"] {
        cut_element(&mut page, tag);
    }
    let last = entries.last()?.0.clone();
    if page.contains("</EnumerationResults>") {
        // The tilde sorts after every name below a prefix.
        let marker = if last.ends_with('/') { last + "~" } else { last };
        let kept: String = entries.into_iter().map(|(_, element)| element).collect();
        let end = format!("{kept}</Blobs><NextMarker>{marker}</NextMarker>");
        return Some(page.replace("<NextMarker/>", "").replace("</Blobs>", &end));
    }
    let token = BASE64_STANDARD.encode(last);
    let mut kept = format!(
        "<IsTruncated>true</IsTruncated><KeyCount>{limit}</KeyCount>\
         <NextContinuationToken>{token}</NextContinuationToken>"
    );
    // Clients expect the elements of one kind to be next to each other.
    entries.sort_by_key(|(_, element)| element.starts_with("<CommonPrefixes>"));
    kept.extend(entries.into_iter().map(|(_, element)| element));
    page.insert_str(page.find("</ListBucketResult>")?, &kept);
    Some(page)
}

/// Removes the first element `tag` from `xml`, and returns what was inside.
pub(super) fn cut_element(xml: &mut String, tag: &str) -> Option<String> {
    let (before, rest) = xml.split_once(&format!("<{tag}>"))?;
    let (inside, after) = rest.split_once(&format!("</{tag}>"))?;
    let inside = inside.to_owned();
    *xml = format!("{before}{after}");
    Some(inside)
}
