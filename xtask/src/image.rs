//! OCI images of one program and its libraries, with no base image.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{
    architecture::Architecture,
    files::{empty, write},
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

/// Moves a JSON text among them.
fn json(layout: &Path, text: String, kind: &str) -> Result<String> {
    let part = layout.join("part");
    write(&part, text).and_then(|()| Ok(blob(layout, &part, kind)?.1))
}

/// Adds one architecture's image to the layout in `work`, and returns its descriptor.
fn add(
    work: &Path,
    (architecture, program): (Architecture, &Path),
    name: &str,
    arguments: &[&str],
) -> Result<String> {
    let (root, layout, part) = (empty(work.join("root"))?, work.join("layout"), work.join("part"));
    architecture.copy_program(program, &root.join("usr/bin").join(name), &root)?;
    let (digest, layer) = tar(&root, &part).and_then(|()| blob(&layout, &part, "layer.v1.tar"))?;
    let platform = format!(r#""os":"linux","architecture":"{}""#, architecture.name());
    let config = format!(
        r#"{{{platform},"config":{{"Env":["PATH=/usr/bin"],"Entrypoint":["{name}"],"Cmd":{arguments:?}}},"rootfs":{{"type":"layers","diff_ids":["{digest}"]}}}}"#
    );
    let config = json(&layout, config, "config.v1+json")?;
    let manifest = format!(
        r#"{{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":{{{config}}},"layers":[{{{layer}}}]}}"#
    );
    Ok(format!(r#"{{{},"platform":{{{platform}}}}}"#, json(&layout, manifest, "manifest.v1+json")?))
}

/// Writes an archive of the image `localhost/PROGRAM:tag`, which runs the program with `arguments` by default.
pub fn build(
    programs: &[(Architecture, &Path)],
    tag: &str,
    arguments: &[&str],
    archive: &Path,
) -> Result<()> {
    let name =
        programs.first().and_then(|it| it.1.file_name()).context("no program")?.to_string_lossy();
    let work = empty(archive.with_extension("work"))?;
    let layout = work.join("layout");
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let images: Vec<_> =
        programs.iter().map(|it| add(&work, *it, &name, arguments)).collect::<Result<_>>()?;
    let index = |manifests: String| {
        format!(
            r#"{{"schemaVersion":2,"mediaType":"application/vnd.oci.image.index.v1+json","manifests":[{manifests}]}}"#
        )
    };
    let all = json(&layout, index(images.join(",")), "index.v1+json")?;
    let names = format!(
        r#""io.containerd.image.name":"localhost/{name}:{tag}","org.opencontainers.image.ref.name":"{tag}""#
    );
    write(&layout.join("index.json"), index(format!(r#"{{{all},"annotations":{{{names}}}}}"#)))?;
    write(&layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    tar(&layout, archive)?;
    Ok(fs::remove_dir_all(work)?)
}
