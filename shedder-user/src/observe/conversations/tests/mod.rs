mod encrypted;
mod network;
mod one_way;
mod plain;
mod sampling;
