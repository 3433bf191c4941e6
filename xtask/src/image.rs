//! OCI images of one program and its libraries, with no base image.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{
    files::{copy_with_libraries, empty, write},
    shell::output,
};

fn tar(directory: &Path, to: &Path) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args([
        "--owner=0",
        "--group=0",
        "--numeric-owner",
        "--sort=name",
        "--mtime=@0",
        "--mode=u=rwX,go=rX",
        "-cf",
    ]);
    output(tar.arg(to).arg("-C").arg(directory).arg(".")).map(drop)
}

/// Moves a file among a layout's blobs. Returns its digest, and the fields of its descriptor.
fn blob(layout: &Path, file: &Path, kind: &str) -> Result<(String, String)> {
    let sum = output(Command::new("sha256sum").arg(file))?;
    let (sum, size) = (sum.get(..64).context("sha256sum gives no sum")?, file.metadata()?.len());
    fs::rename(file, layout.join("blobs/sha256").join(sum))?;
    let fields = format!(
        r#""mediaType":"application/vnd.oci.image.{kind}","digest":"sha256:{sum}","size":{size}"#
    );
    Ok((format!("sha256:{sum}"), fields))
}

/// Writes an archive of the image `localhost/PROGRAM:tag`, which runs the program with `arguments` by default.
pub fn build(program: &Path, tag: &str, arguments: &[&str], archive: &Path) -> Result<()> {
    let name = program.file_name().context("no program")?.to_string_lossy();
    let work = empty(archive.with_extension("work"))?;
    let (root, layout, part) = (work.join("root"), work.join("layout"), work.join("part"));
    copy_with_libraries(program, &root.join("usr/bin").join(&*name), &root)?;
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let json = |text: String, kind| write(&part, text).and_then(|()| blob(&layout, &part, kind));

    let (digest, layer) = tar(&root, &part).and_then(|()| blob(&layout, &part, "layer.v1.tar"))?;
    let architecture = output(Command::new("dpkg").arg("--print-architecture"))?;
    let config = format!(
        r#"{{"os":"linux","architecture":"{}","config":{{"Env":["PATH=/usr/bin"],"Entrypoint":["{name}"],"Cmd":{arguments:?}}},"rootfs":{{"type":"layers","diff_ids":["{digest}"]}}}}"#,
        architecture.trim()
    );
    let (_, config) = json(config, "config.v1+json")?;
    let manifest = format!(
        r#"{{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":{{{config}}},"layers":[{{{layer}}}]}}"#
    );
    let (_, manifest) = json(manifest, "manifest.v1+json")?;
    let names = format!(
        r#""io.containerd.image.name":"localhost/{name}:{tag}","org.opencontainers.image.ref.name":"{tag}""#
    );
    write(
        &layout.join("index.json"),
        format!(r#"{{"schemaVersion":2,"manifests":[{{{manifest},"annotations":{{{names}}}}}]}}"#),
    )?;
    write(&layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    tar(&layout, archive)?;
    Ok(fs::remove_dir_all(work)?)
}
