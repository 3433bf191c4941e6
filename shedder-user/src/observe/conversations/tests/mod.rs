mod encrypted;
mod network;
mod plain;
mod sampling;
